"""`tfx-flock doctor`: one small job that checks what a step assumes of a backend and a store."""
