"""Runs a training function with faults in this process, through the real watcher and checkpointer."""

import functools
import shutil

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tfx_flock.compat import table
from tfx_flock.frameworks.keras import fits, random_state
from tfx_flock.frameworks.keras.watched_fit import WatchedFit
from tfx_flock.frameworks.listener import FitListener
from tfx_flock.recovery.checkpointer import Checkpointer, Code
from tfx_flock.recovery.notice import NOTICE, RestartNeeded
from tfx_flock.recovery.policy import SavePolicy
from tfx_flock.recovery.uploads import Uploads

X = np.linspace(-1, 1, 32, dtype="float32").reshape(16, 2)
Y = X @ np.array([[2.0], [-1.0]], "float32")


class Killed(BaseException):
    pass


class FolderStore:
    has_other_writers, keeps_previous = False, True

    def __init__(self, folder):
        self.folder, self.uploads = folder, Uploads(True, 0, str(folder))
        folder.mkdir(exist_ok=True)

    def names(self):
        return [file.name for file in self.folder.iterdir()]

    def fetch(self, name, target):
        shutil.copyfile(self.folder / name, target)

    def put(self, name, file, replaces, is_progress, is_urgent):
        shutil.move(file, self.folder / name)
        for each in replaces:
            self.discard(each)

    def discard(self, name, is_progress=False):
        (self.folder / name).unlink(missing_ok=True)

    def finish(self):
        pass

    def outlasts_restart(self, uri):
        return False


class Listener(FitListener):
    def __init__(self):
        self.epochs, self.is_watched = [], True

    def on_epoch(self, epoch, is_restored):
        self.epochs.append(epoch)
        return False

    def on_unwatched(self):
        self.is_watched = False


class Job:
    """`faults` gives "kill" or "notice" for steps, which are counted over all restarts. Each epoch is saved."""

    def __init__(self, folder, faults=(), policy=None):
        self.store, self.faults = FolderStore(folder / "checkpoints"), dict(faults)
        self.policy = policy or functools.partial(SavePolicy, 1000, every_epochs=1, free_seconds=1000)
        self.steps, self.starts, self.said, self.listeners = 0, 0, [], []

    def step(self, *_, **__):
        self.steps += 1
        if self.faults.get(self.steps) == "kill":
            raise Killed
        NOTICE.is_given |= self.faults.get(self.steps) == "notice"

    def get_state(self):
        """It stands for the world outside, which no checkpoint holds."""

    def set_state(self, state):
        pass

    @property
    def output(self):
        return " ".join(self.said)

    def counter(self, library=keras):
        return library.callbacks.LambdaCallback(on_train_batch_end=functools.partial(self.step))

    def calmly(self, train):
        """What `train` gives with nothing of ours in place."""
        faults, self.faults = self.faults, {}
        try:
            _start_afresh()
            return train()
        finally:
            self.faults, self.calm_steps, self.steps = faults, self.steps, 0

    def run(self, train):
        while self.starts < 10:
            self.starts += 1
            try:
                return self._start(train)
            except (Killed, RestartNeeded):
                pass
            finally:
                NOTICE.is_given = False
        raise AssertionError("It never ends.")

    def _say(self, text):
        self.said.append(text)
        print(text)

    def _start(self, train):
        with table.Patches(self._say) as patches:
            checkpointer = Checkpointer(self.store, self.policy, Code("code"), self._say, is_writer=True)

            def watch(fit):
                self.listeners.append(listener := Listener())
                return WatchedFit(fit, listener, checkpointer, patches).run()

            patches.install(table.CHECKPOINTS)
            patches.install(table.SAME_DRAWS)
            fits.intercept(patches, watch)
            _start_afresh()
            return train()


def _start_afresh():
    for library in (keras, tf_keras):
        library.backend.clear_session()
    tf.random.set_seed(None)
    random_state.seed_unseeded("job")


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def line(K=keras, rate=0.1, eagerly=True):
    model = K.Sequential([K.Input((2,)), K.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(K.optimizers.SGD(rate, momentum=0.5), "mse", run_eagerly=eagerly)
    return model


def fit(job, model, data=None, callbacks=(), epochs=3, **options):
    """Four steps an epoch."""
    counter = job.counter(keras if isinstance(model, keras.Model) else tf_keras)
    data = rows().batch(4) if data is None else data
    history = model.fit(data, epochs=epochs, callbacks=[*callbacks, counter], verbose=0, **options)
    return history.history, [array.tolist() for array in model.get_weights()]
