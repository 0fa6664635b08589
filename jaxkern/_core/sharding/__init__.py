"""Keeps each device's kernel on its own shard, under Explicit axes, Auto axes and `shard_map`."""
