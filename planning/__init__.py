"""From a job and its input to tasks, quotas and shard cuts."""
