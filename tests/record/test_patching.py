import inspect
from types import ModuleType

import pytest

import rollout_prof as rp
from rollout_prof import profiler
from rollout_prof.analysis.summary import summarise
from rollout_prof.record.patching import Patcher, Target
from rollout_prof.record.phase import Phase
from tests.support import paths

TIMED = Phase("timed", automatic=True)


@pytest.fixture
def library():
    class Base:
        def inherited(self, value=1):
            return value

    class Engine(Base):
        @staticmethod
        def static(value):
            return value

        def fails(self, error):
            raise error

    module = ModuleType("library")
    module.Engine = Engine
    return module


@pytest.fixture
def patcher(tmp_path):
    with rp.profile(tmp_path):
        yield Patcher(profiler._session)


def test_every_kind_of_attribute_is_put_back(library, patcher):
    before, signature = dict(vars(library.Engine)), inspect.signature(library.Engine.inherited)
    for name in ("inherited", "static"):
        patcher.install(library, Target(f"Engine.{name}", TIMED))
    assert (library.Engine().inherited(2), library.Engine().static(3)) == (2, 3)
    assert inspect.signature(library.Engine.inherited) == signature
    assert dict(vars(library.Engine)) != before
    patcher.remove_all()
    assert dict(vars(library.Engine)) == before


def test_wrapping_an_inherited_method_hides_no_mixin(library, patcher):
    class Mixin(library.Engine.__base__):
        def inherited(self):
            return "mixin"

    class Mixed(library.Engine, Mixin):
        pass

    patcher.install(library, Target("Engine.inherited", TIMED))
    assert Mixed().inherited() == "mixin"


def test_a_later_patch_by_someone_else_survives_our_removal(tmp_path, library):
    with rp.profile(tmp_path):
        patcher = Patcher(profiler._session)
        patcher.install(library, Target("Engine.inherited", TIMED))
        ours = library.Engine.inherited
        library.Engine.inherited = lambda self: ours(self) + 1
        patcher.remove_all()
        assert library.Engine().inherited() == 2
    assert paths(summarise(tmp_path)) == set()


def test_a_missing_target_warns_and_is_not_measured(library, patcher, caplog):
    patcher.install(library, Target("Engine.gone", TIMED))
    patcher.install(library, Target("Other.gone", TIMED, optional=True))
    (record,) = caplog.records
    assert "no library.Engine.gone, so its time is not measured" in record.message


def fails_before(*args):
    raise RuntimeError("ours")
    yield


def fails_after(*args):
    try:
        yield
    finally:
        raise RuntimeError("ours")


@pytest.mark.parametrize("action", [lambda *args: 1 / 0, lambda: None, fails_before, fails_after])
def test_our_fault_warns_once_and_the_call_is_unchanged(library, patcher, caplog, action):
    patcher.install(library, Target("Engine.inherited", action))
    assert [library.Engine().inherited(value) for value in (4, 5)] == [4, 5]
    assert len(caplog.records) == 1

    patcher.install(library, Target("Engine.fails", action))
    for error in (StopIteration(), KeyboardInterrupt()):
        with pytest.raises(type(error)) as raised:
            library.Engine().fails(error)
        assert (raised.value, raised.value.__context__) == (error, None)
