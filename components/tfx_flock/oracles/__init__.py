"""The bridge to keras-tuner and Optuna."""
