from rollout_prof.cli.main import main

main()
