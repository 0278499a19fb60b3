"""The table of samplers and pruners. Each names the function that makes it, which is imported on first use."""

SAMPLERS = {
    "auto": "tfx_flock.schedulers.auto:Auto",
    "tpe": "tfx_flock.schedulers.optuna_samplers:tpe",
    "qmc": "tfx_flock.schedulers.optuna_samplers:qmc",
    "cmaes": "tfx_flock.schedulers.optuna_samplers:cmaes",
    "nsga2": "tfx_flock.schedulers.optuna_samplers:nsga2",
}
PRUNERS = {
    "auto": "tfx_flock.schedulers.race:auto",
    "asha": "tfx_flock.schedulers.asha:Asha",
    "median": "tfx_flock.schedulers.optuna_pruners:median",
}
