"""Keras 3 and tf_keras: watching a `fit`, its state, its recovery, and scoring it inside an epoch."""
