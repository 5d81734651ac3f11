"""What a shard runs. Shard 0, the leader, also synchronizes the trainers."""
