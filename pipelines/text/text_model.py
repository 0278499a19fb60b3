"""Tunes and fine-tunes a pretrained sentence encoder as a classifier, with transformers.Trainer."""

from __future__ import annotations

import keras_tuner
import tensorflow as tf
import transformers
from tfx import v1 as tfx
from transformers.trainer_utils import get_last_checkpoint

from tfx_flock import training

FEATURES = {"text": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}


def read(patterns: list[str], tokenizer: transformers.PreTrainedTokenizerBase) -> list[dict[str, object]]:
    records = tf.data.TFRecordDataset(sorted(tf.io.gfile.glob(patterns)), "GZIP")
    rows = records.map(lambda record: tf.io.parse_single_example(record, FEATURES)).as_numpy_iterator()
    return [
        {**tokenizer(row["text"].decode(), truncation=True, max_length=24), "labels": int(row["label"])} for row in rows
    ]


def accuracy(found: transformers.EvalPrediction) -> dict[str, float]:
    return {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()}


def fine_tune(fn_args: tfx.components.FnArgs, hp: keras_tuner.HyperParameters, epochs: int) -> transformers.Trainer:
    name, labels = fn_args.custom_config["model"], fn_args.custom_config["labels"]
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, id2label=dict(enumerate(labels)))
    folder = training.checkpoint_dir()
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=hp.Float("learning_rate", 1e-5, 1e-3, sampling="log"),
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        use_cpu=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=read(fn_args.train_files, tokenizer),
        eval_dataset=read(fn_args.eval_files, tokenizer),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[training.TransformersCallback()],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    return trainer


def tuner_fn(fn_args: tfx.components.FnArgs) -> tfx.components.TunerFnResult:
    class FineTuning(keras_tuner.RandomSearch):
        def run_trial(self, trial: keras_tuner.engine.trial.Trial) -> dict[str, float]:
            return {"eval_loss": fine_tune(fn_args, trial.hyperparameters, epochs=2).evaluate()["eval_loss"]}

    tuner = FineTuning(objective=keras_tuner.Objective("eval_loss", "min"), max_trials=4, seed=1)
    return tfx.components.TunerFnResult(tuner=tuner, fit_kwargs={})


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    best = keras_tuner.HyperParameters.from_config(fn_args.hyperparameters)
    fine_tune(fn_args, best, epochs=3).save_model(fn_args.serving_model_dir)
