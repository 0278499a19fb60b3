"""A tiny BERT under transformers.Trainer, as a run_fn and as a search."""

import types

import keras_tuner
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from tests.modules import outside
from tfx_flock import training

TOKENS = torch.randint(1, 30, (48, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": int(row[0] > 15)} for row in TOKENS]


class Witness(transformers.TrainerCallback):
    def __init__(self, config, name):
        self.config, self.name = config, name

    def on_step_begin(self, args, state, control, **_):
        outside.note(self.config, "step", step=state.global_step, rank=args.process_index, name=self.name)
        outside.strike(self.config, f"{args.process_index}:{state.global_step}")


def train(config, rate, name="", own_folder=None):
    transformers.set_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=16))
    folder = own_folder or training.checkpoint_dir()
    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=rate,
        num_train_epochs=5,
        per_device_train_batch_size=4,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    callbacks = [Witness(config, name), *([] if own_folder else [training.TransformersCallback()])]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=ROWS[:32], eval_dataset=ROWS[32:], callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=None if own_folder else get_last_checkpoint(folder))
    return trainer


def run_fn(fn_args):
    is_unchanged = fn_args.custom_config.get("is_unchanged")
    trainer = train(fn_args.custom_config, 0.03, own_folder=fn_args.model_run_dir if is_unchanged else None)
    scores = trainer.evaluate()
    if trainer.is_world_process_zero():
        losses = [each["eval_loss"] for each in trainer.state.log_history if "eval_loss" in each]
        weights = trainer.model.classifier.weight.tolist()
        outside.save_result(fn_args, loss=scores["eval_loss"], losses=losses, weights=weights)


def tuner_fn(fn_args):
    class Search(keras_tuner.GridSearch):
        def run_trial(self, trial):
            rate = trial.hyperparameters.Choice("rate", [0.01, 0.02, 3.0, 10.0])
            trainer = train(fn_args.custom_config, rate, str(rate))
            trainer.save_model(self.get_trial_dir(trial.trial_id))
            return {"eval_loss": trainer.state.best_metric}

    objective = keras_tuner.Objective("eval_loss", "min")
    return types.SimpleNamespace(
        tuner=Search(objective=objective, max_trials=4, directory=fn_args.working_dir), fit_kwargs={}
    )
