"""The same search and training inside a plain Kubeflow Pipelines component, run by kfp's local runner.

It needs kfp 2.7 or later, and so TFX 1.21.
"""

import sys
from pathlib import Path

from kfp import dsl, local


@dsl.component(base_image="tfx-flock", install_kfp_package=False)
def tune_and_train(
    module_file: str, trials: int, work: dsl.Output[dsl.Artifact], model: dsl.Output[dsl.Model]
) -> float:
    import shutil

    import tfx_flock

    parallel = {"num_parallel_trials": 2}
    tuned = tfx_flock.tune(module_file, root=work.path, tune_args=parallel, custom_config={"trials": trials})
    trained = tfx_flock.train(module_file, root=work.path, hyperparameters=tuned)
    shutil.copytree(trained.model_path, model.path)
    model.metadata.update(tuned.best_hyperparameters.values)
    return trained.metrics["val_accuracy"]


def main(root: str) -> dict:
    local.init(runner=local.SubprocessRunner(use_venv=False), pipeline_root=root)
    return tune_and_train(module_file=str(Path(__file__).resolve().with_name("digits.py")), trials=2).outputs


if __name__ == "__main__":
    print(main(sys.argv[1] if sys.argv[1:] else "out/kfp"))
