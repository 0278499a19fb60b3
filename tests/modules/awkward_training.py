"""Training code that several workers must get right, or refuse. `custom_config["cases"]` names functions here."""

import importlib
import os

import numpy as np
import tensorflow as tf
from drawn_training import BATCH, X, Y, dense, rows, with_own_step
from witness import save_result


def fitted(K, strategy, kind=None, layers=lambda: (), data=None, loss="mse", optimizer="sgd", **options):
    with strategy.scope():
        hidden = given = K.Input((3,))
        for layer in [*layers(), dense(K, 1, dtype="float32")]:
            hidden = layer(hidden)
        model = (kind or K.Model)(given, hidden)
        model.compile(optimizer=optimizer, loss=loss, **options)
    history = model.fit(rows((X, Y)).batch(BATCH) if data is None else data, epochs=2, verbose=0).history
    return {**history, "weights": np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])}


def overflow_on_one_worker(K, strategy):
    y = Y.copy()
    y[0] = 300
    return fitted(
        K,
        strategy,
        None,
        lambda: [dense(K, 4, dtype="mixed_float16")],
        rows((X, y)).batch(BATCH),
        optimizer=scaled(K, strategy),
    )


def scaled(K, strategy):
    with strategy.scope():
        return K.mixed_precision.LossScaleOptimizer(K.optimizers.SGD(0.001), initial_scale=2.0**11)


def noise_that_does_not_matter(K, strategy):
    """Dropout and sampling, which the check must not take for a misfit."""

    def find_loss(model, x, y, predicted):
        noise = tf.random.normal(tf.shape(y)) * tf.cast(tf.random.uniform(tf.shape(y), 1, 9, tf.int32), tf.float32)
        return tf.reduce_mean(tf.square(y - predicted)) + tf.stop_gradient(
            tf.reduce_mean(noise + tf.nn.dropout(y, 0.5))
        )

    return {"weights": fitted(K, strategy, with_own_step(K, find_loss))["weights"]}


def penalty_that_starts_at_zero(K, strategy):
    class Penalty(K.layers.Layer):
        def call(self, inputs):
            self.add_loss(0.1 * tf.reduce_sum(tf.square(inputs)))
            return inputs

    return fitted(K, strategy, layers=lambda: [K.layers.Dense(2, kernel_initializer="zeros"), Penalty()])


def decorated_step_that_sums_its_own_gradients(K, strategy):
    class Decorated(K.Model):
        @tf.function
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(data[1] - self(data[0]))) / BATCH
            gradients = tf.distribute.get_replica_context().all_reduce("SUM", tape.gradient(loss, self.weights))
            self.optimizer.apply_gradients(zip(gradients, self.weights, strict=True))
            return {"own": loss}

    return fitted(K, strategy, Decorated)


def summing(K, change):
    class Summing(K.Model):
        def train_step(self, data):
            replicas = tf.distribute.get_replica_context()
            with tf.GradientTape() as tape:
                loss = tf.nn.compute_average_loss(tf.square(data[1] - self(data[0]))[:, 0], global_batch_size=BATCH)
            gradients = replicas.all_reduce("SUM", list(map(change, tape.gradient(loss, self.weights))))
            self.optimizer.apply_gradients(zip([tf.cast(each, tf.float32) for each in gradients], self.weights))  # noqa: B905
            return {"own": loss}

    return Summing


def casting_before_its_own_sum(K, strategy):
    return fitted(K, strategy, summing(K, lambda gradient: tf.cast(gradient, tf.float64)))


def clipping_before_its_own_sum(K, strategy):
    return fitted(K, strategy, summing(K, lambda gradient: tf.clip_by_value(gradient, -0.01, 0.01)))


def gradients_divided_by_the_rows_at_hand(K, strategy):
    class Dividing(K.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(data[1] - self(data[0])))
            gradients = [each / data[0].shape[0] for each in tape.gradient(loss, self.weights)]
            self.optimizer.apply_gradients(zip(gradients, self.weights))  # noqa: B905
            return {"own": loss}

    return fitted(K, strategy, Dividing, data=rows((X, Y)).batch(8, drop_remainder=True))


def rank(strategy):
    return int(strategy.num_replicas_in_sync > 1 and strategy.cluster_resolver.task_type == "worker")


def statistics_of_each_worker(K, strategy):
    def scaling():
        (layer := K.layers.Normalization(name="scaling")).adapt(X * (1 + rank(strategy)))
        return [layer]

    return fitted(K, strategy, layers=scaling)


def vocabulary_of_each_worker(K, strategy):
    def lookup():
        words = K.layers.IntegerLookup(vocabulary=[1, 2 + rank(strategy)], output_mode="count", name="words")
        return [K.layers.Discretization([0.0, 1.0]), words]

    return fitted(K, strategy, layers=lookup)


def constant_of_each_worker(K, strategy):
    return fitted(K, strategy, layers=lambda: [K.layers.Rescaling(1.0 + rank(strategy), name="factor")])


def parts_of_different_lengths(K, strategy):
    class OnGraphs(K.Model):
        def call(self, graphs):
            return self.layer(tf.math.segment_sum(*graphs))

    with strategy.scope():
        model = OnGraphs()
        model.layer = dense(K, 1)
        model.compile("sgd", "mse")
    return model.fit(tf.data.Dataset.from_tensors(((X[:8], np.arange(8) // 2), Y[:4])), verbose=0).history


def ragged_rows_and_one_left_over(K, strategy):
    class Bags(K.Model):
        def call(self, words):
            return self.layer(tf.reduce_sum(tf.gather(X, words), 1))

    with strategy.scope():
        model = Bags()
        model.layer = dense(K, 1)
        model.layer.build((None, 3))
        model.built = True
        model.compile("sgd", "mse")
    words = tf.data.Dataset.range(5).map(lambda n: (tf.range(n + 1), tf.gather(Y, n)))
    return model.fit(words.ragged_batch(4), epochs=2, verbose=0).history


def going_on_after_a_failed_step(K, strategy):
    """The failure races with the gradients' message, so it is repeated."""

    class Checked(K.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0]))
            gradients = tape.gradient(loss, self.trainable_variables)
            tf.debugging.check_numerics(loss, "loss")
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
            return {"own": loss}

    with strategy.scope():
        model = Checked([K.Input((3,)), dense(K, 3), dense(K, 1)])
        model.compile("sgd", "mse")
    good, overflowing = (rows((x, Y)).batch(BATCH) for x in (X, X * np.float32(1e30)))
    losses, failures = [], 0
    for _ in range(25):
        losses += model.fit(good, verbose=0).history["own"]
        weights = model.get_weights()
        try:
            model.fit(overflowing, verbose=0)
        except tf.errors.InvalidArgumentError:
            failures += 1
            model.set_weights(weights)
    return {"own": losses, "failures": [failures]}


def gradient_penalty(K, strategy):
    def find_loss(model, x, y, predicted):
        with tf.GradientTape() as tape:
            tape.watch(x)
            output = model(x)
        return tf.reduce_mean(tf.square(y - predicted)) + tf.reduce_mean(tf.square(tape.gradient(output, x)))

    return fitted(K, strategy, with_own_step(K, find_loss), lambda: [dense(K, 4, activation="tanh")])


def numpy_in_an_eager_metric(K, strategy):
    def median_error(y, predicted):
        return np.median(np.abs(y.numpy() - predicted.numpy()))

    return fitted(K, strategy, metrics=[median_error], run_eagerly=True)


def masked_sequences(K, strategy):
    tokens = np.random.RandomState(0).randint(0, 4, (19, 5)).astype("int32")
    with strategy.scope():
        embedding = K.layers.Embedding(4, 3, K.initializers.RandomUniform(seed=1), mask_zero=True)
        model = K.Sequential([K.Input((5,), dtype="int32"), embedding, dense(K, 4, activation="softmax")])

        def own(y, predicted):
            return K.losses.sparse_categorical_crossentropy(y, predicted)

        model.compile(K.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["accuracy", own])
    return model.fit(rows((tokens, tokens)).batch(BATCH), epochs=2, verbose=0).history


def adversarial_rows(K, strategy):
    mse = K.losses.MeanSquaredError()

    def find_loss(model, x, y, _predicted):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = mse(y, model(x))
        return mse(y, model(x + 2 * tf.stop_gradient(tape.gradient(loss, x))))

    return fitted(K, strategy, with_own_step(K, find_loss))


def metrics_that_do_not_add_up(K, strategy):
    class Smallest(K.metrics.Metric):
        def __init__(self):
            super().__init__(name="smallest")
            self.error = self.add_weight(name="error", initializer=K.initializers.Constant(100.0))

        def update_state(self, y, predicted, sample_weight=None):
            self.error.assign(tf.minimum(self.error, tf.reduce_min(tf.abs(y - predicted))))

        def result(self):
            return self.error

        def reset_state(self):
            self.error.assign(100.0)

    with strategy.scope():
        smallest = Smallest()
    return fitted(K, strategy, metrics=[smallest])


def loss_read_inside_the_scope(K, strategy):
    with strategy.scope():
        return {"loss": [float(K.losses.MeanSquaredError()(Y, Y + 1))]}


def contrastive_keras_loss(K, strategy):
    def find_loss(_model, x, _y, predicted):
        scores = tf.matmul(predicted, predicted, transpose_b=True)
        return K.losses.SparseCategoricalCrossentropy(from_logits=True)(tf.range(tf.shape(x)[0]), scores)

    return fitted(K, strategy, with_own_step(K, find_loss))


def small_sum_beside_a_mean(K, strategy):
    def find_loss(_model, _x, y, predicted):
        return tf.reduce_mean(tf.square(y - predicted)) + 5e-5 * tf.reduce_sum(tf.abs(predicted))

    return fitted(K, strategy, with_own_step(K, find_loss))


def weight_set_from_rows(K, strategy):
    class Centred(K.layers.Layer):
        def build(self, shape):
            self.centre = self.add_weight(name="centre", shape=shape[1:], initializer="zeros", trainable=False)

        def call(self, inputs, training=False):
            if training:
                self.centre.assign(0.5 * self.centre + 0.5 * tf.reduce_mean(inputs, 0))
            return inputs - self.centre

    return fitted(K, strategy, layers=lambda: [Centred()])


def root_of_a_mean(K, strategy):
    return fitted(K, strategy, with_own_step(K, lambda _, x, y, p: tf.sqrt(tf.reduce_mean(tf.square(y - p)))))


def negatives_from_the_batch(K, strategy):
    def find_loss(_model, _x, _y, predicted):
        return -tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(predicted * tf.transpose(predicted))))

    return fitted(K, strategy, with_own_step(K, find_loss))


def logged_maximum(K, strategy):
    class Logging(K.Model):
        def train_step(self, data):
            return {**super().train_step(data), "largest": tf.reduce_max(data[0])}

    return fitted(K, strategy, Logging)


def damaged_data(K, strategy):
    return fitted(K, strategy, data=rows((X, Y)).map(lambda x, y: (x * tf.strings.to_number("oops"), y)).batch(BATCH))


def divided_by_hand(K, strategy):
    return fitted(K, strategy, data=rows((X, Y)).shard(2, rank(strategy)).batch(BATCH))


def run_fn(fn_args):
    K = importlib.import_module(fn_args.custom_config["keras"])
    strategy = (
        tf.distribute.MultiWorkerMirroredStrategy() if "TF_CONFIG" in os.environ else tf.distribute.get_strategy()
    )
    result = {}
    for name in fn_args.custom_config["cases"]:
        try:
            result[name] = globals()[name](K, strategy)
        except ValueError as error:
            if not fn_args.custom_config.get("catch"):
                raise
            result[name] = str(error)
    save_result(fn_args, result)
