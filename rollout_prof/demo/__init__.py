"""The small RL job behind `rollout-prof demo`."""
