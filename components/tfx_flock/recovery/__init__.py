"""When checkpoints are saved, where they are kept and what they hold. It knows no training library."""
