"""The private names of TensorFlow, both Kerases and keras-tuner that we use, grouped by what needs them."""

from tfx_flock.compat.private import Private

_PYTHON = "tensorflow.python"
_CONTEXT = f"{_PYTHON}.eager.context:Context"
_DISTRIBUTE = f"{_PYTHON}.distribute"
_RESOURCES = f"{_PYTHON}.ops.resource_variable_ops"
_SHUFFLE = f"{_PYTHON}.data.ops.shuffle_op"
_LEGACY_OPTIMIZER = "tf_keras:optimizers.legacy.Optimizer"
_DATA_HANDLER = "tf_keras.src.engine.data_adapter:DataHandler"
_FLOAT = "keras_tuner.engine.hyperparameters:Float"
_BAYESIAN = "keras_tuner:oracles.BayesianOptimizationOracle"


class State:
    """The names for finding the variables and random generators of a model of either Keras."""

    container = Private("tf_keras.src.engine.compile_utils", "Container")
    loss_scale = Private("tf_keras.src.mixed_precision.loss_scale_optimizer", "_DynamicLossScaleState")
    random_generator = Private("tf_keras.src.backend", "RandomGenerator")
    seed_generator = Private("tf_keras.src.backend", "_SEED_GENERATOR")
    autocast = Private("tf_keras.src.mixed_precision.autocast_variable", "AutoCastVariable")
    uncast = Private("tf_keras.src.mixed_precision.autocast_variable:AutoCastVariable", "_variable")
    sharded = Private(f"{_DISTRIBUTE}.sharded_variable", "ShardedVariable")
    aggregating = Private(f"{_DISTRIBUTE}.ps_values", "AggregatingVariable")
    caching = Private(f"{_DISTRIBUTE}.ps_values", "CachingVariable")
    on_server = Private(f"{_DISTRIBUTE}.ps_values:AggregatingVariable", "_v")
    value_container = Private(f"{_DISTRIBUTE}.distribute_utils", "value_container")
    dependencies = Private(f"{_PYTHON}.trackable.base:Trackable", "_self_unconditional_checkpoint_dependencies")
    dependency_names = Private(f"{_PYTHON}.trackable.base:Trackable", "_self_unconditional_dependency_names")
    context = Private(f"{_PYTHON}.eager.context", "context")
    op_seeds = Private(_CONTEXT, "_rng")
    global_seed = Private(f"{_PYTHON}.eager.context", "global_seed")


class Keras3:
    """The names for the state of a Keras 3 model and its callbacks."""

    layers = Private("keras:Layer", "_flatten_layers")
    trainable = Private("keras:Layer", "_trainable_variables")
    non_trainable = Private("keras:Layer", "_non_trainable_variables")
    trained = Private("keras:Optimizer", "_trainable_variables")
    strategy = Private("keras:Optimizer", "_distribution_strategy")
    iterations = Private("keras:Optimizer", "_iterations")
    get_global = Private("keras.src.backend.common.global_state", "get_global_attribute")
    set_global = Private("keras.src.backend.common.global_state", "set_global_attribute")
    running_hooks = Private("keras:callbacks.CallbackList", "_futures")
    model = Private("keras:callbacks.Callback", "_model")
    choose_direction = Private("keras:callbacks.EarlyStopping", "_set_monitor_op")
    writers = Private("keras:callbacks.TensorBoard", "_writers")
    summary_state = Private("keras:callbacks.TensorBoard", "_prev_summary_state")
    is_tracing = Private("keras:callbacks.TensorBoard", "_is_tracing")
    is_profiling = Private("keras:callbacks.TensorBoard", "_profiler_started")


class TfKeras:
    """The names for the state of a tf_keras model and its callbacks. Those that Keras3 has too mean the same."""

    layers = Private("tf_keras:layers.Layer", "_flatten_layers")
    trainable = Private("tf_keras:layers.Layer", "_trainable_weights")
    non_trainable = Private("tf_keras:layers.Layer", "_non_trainable_weights")
    layer_generator = Private("tf_keras:layers.Dropout", "_random_generator")
    seed = Private("tf_keras.src.backend:RandomGenerator", "_seed")
    trained = Private("tf_keras:optimizers.Optimizer", "_index_dict")
    strategy = Private("tf_keras:optimizers.Optimizer", "_distribution_strategy")
    iterations = Private("tf_keras:optimizers.Optimizer", "_iterations")
    slots = Private(_LEGACY_OPTIMIZER, "_slots")
    has_hypers = Private(_LEGACY_OPTIMIZER, "_hypers_created")
    create_weights = Private(_LEGACY_OPTIMIZER, "_create_all_weights")
    unique_id = Private(f"{_RESOURCES}:BaseResourceVariable", "_unique_id")
    shared_name = Private(f"{_RESOURCES}:BaseResourceVariable", "_shared_name")
    writers = Private("tf_keras:callbacks.TensorBoard", "_writers")
    summary_state = Private("tf_keras:callbacks.TensorBoard", "_prev_summary_state")
    writes_graph = Private("tf_keras:callbacks.TensorBoard", "_should_write_train_graph")
    is_tracing = Private("tf_keras:callbacks.TensorBoard", "_is_tracing")
    is_profiling = Private("tf_keras:callbacks.TensorBoard", "_profiler_started")


class Datasets:
    """The names for looking inside a `tf.data.Dataset`."""

    inputs = Private("tensorflow:data.Dataset", "_inputs")
    functions = Private("tensorflow:data.Dataset", "_functions")
    shuffle = Private(_SHUFFLE, "_ShuffleDataset")
    seed = Private(f"{_SHUFFLE}:_ShuffleDataset", "_seed")
    seed2 = Private(f"{_SHUFFLE}:_ShuffleDataset", "_seed2")
    reshuffles = Private(f"{_SHUFFLE}:_ShuffleDataset", "_reshuffle_each_iteration")
    take = Private(f"{_PYTHON}.data.ops.take_op", "_TakeDataset")
    skip = Private(f"{_PYTHON}.data.ops.skip_op", "_SkipDataset")
    slices = Private(f"{_PYTHON}.data.ops.from_tensor_slices_op", "_TensorSliceDataset")
    buffer_size = Private(f"{_SHUFFLE}:_ShuffleDataset", "_buffer_size")
    cache = Private(f"{_PYTHON}.data.ops.cache_op", "CacheDataset")
    resource = Private(f"{_PYTHON}.data.ops.iterator_ops:OwnedIterator", "_iterator_resource")
    python_functions = Private(f"{_PYTHON}.ops.script_ops", "_py_funcs")
    eager_function = Private(f"{_PYTHON}.ops.script_ops", "EagerFunc")
    generator_state = Private("tensorflow:data.Dataset", "_GeneratorState")


class DatasetOps:
    """The names for noting how each dataset was made."""

    core = Private(f"{_PYTHON}.ops", "gen_dataset_ops")
    experimental = Private(f"{_PYTHON}.ops", "gen_experimental_dataset_ops")
    variant = Private("tensorflow:data.Dataset", "_variant_tensor_attr")


class Steps:
    """The names for moving Keras's count of an epoch's steps on."""

    in_keras = Private("keras.src.trainers.epoch_iterator:EpochIterator", "_enumerate_iterator")
    in_tf_keras = Private(_DATA_HANDLER, "steps")
    current = Private(_DATA_HANDLER, "_current_step")
    total = Private(_DATA_HANDLER, "_inferred_steps")


class Tracing:
    """The names for watching a step while it is traced."""

    add_op = Private(f"{_PYTHON}.framework.op_def_library", "_apply_op_helper")
    set_seed = Private(_CONTEXT, "_set_global_seed")
    uniform = Private(f"{_PYTHON}.ops.gen_random_ops", "random_uniform")
    uniform_int = Private(f"{_PYTHON}.ops.gen_random_ops", "random_uniform_int")
    normal = Private(f"{_PYTHON}.ops.gen_random_ops", "random_standard_normal")
    truncated_normal = Private(f"{_PYTHON}.ops.gen_random_ops", "truncated_normal")
    shuffle = Private(f"{_PYTHON}.ops.gen_random_ops", "random_shuffle")
    fresh_state = Private(f"{_PYTHON}.ops.stateful_random_ops", "non_deterministic_ints")
    handle = Private(f"{_RESOURCES}:BaseResourceVariable", "handle")
    unread_variable = Private(_RESOURCES, "_UnreadVariable")
    plain_variable = Private(_RESOURCES, "ResourceVariable")
    is_in_xla = Private(f"{_PYTHON}.ops.control_flow_util", "GraphOrParentsInXlaContext")
    replica_thread = Private(f"{_DISTRIBUTE}.mirrored_run", "_MirroredReplicaThread")


class Seeds:
    """The names for shifting the seeds that a trial sets."""

    python_random = Private("tf_keras.src.utils.tf_utils", "random")


class AutoGraph:
    """The names for telling AutoGraph which modules to leave as they are."""

    rules = Private(f"{_PYTHON}.autograph.core.config", "CONVERSION_RULES")
    leave_alone = Private(f"{_PYTHON}.autograph.core.config", "DoNotConvert")


class DataParallel:
    """The names for running a step of either Keras on several workers."""

    dataset = Private(f"{_DISTRIBUTE}.input_lib", "DistributedDataset")
    cardinality = Private(f"{_DISTRIBUTE}.input_lib:DistributedDataset", "_cardinality")
    may_end = Private(f"{_DISTRIBUTE}.input_lib:DistributedIterator", "_enable_get_next_as_optional")
    shard = Private(f"{_PYTHON}.data.ops.shard_op", "_ShardDataset")
    shard_index = Private(f"{_PYTHON}.data.ops.shard_op:_ShardDataset", "_index")
    per_replica = Private(f"{_DISTRIBUTE}.values", "PerReplica")
    per_replica_spec = Private(f"{_DISTRIBUTE}.values", "PerReplicaSpec")
    value_specs = Private(f"{_DISTRIBUTE}.values:PerReplicaSpec", "_value_specs")
    composite = Private("tensorflow:__internal__", "CompositeTensor")
    type_spec = Private("tensorflow:__internal__.CompositeTensor", "_type_spec")
    serialize = Private("tensorflow:TypeSpec", "_serialize")
    component_specs = Private("tensorflow:TypeSpec", "_component_specs")
    to_components = Private("tensorflow:TypeSpec", "_to_components")
    from_components = Private("tensorflow:TypeSpec", "_from_components")
    batch = Private("tensorflow:TensorSpec", "_batch")
    unbatch = Private("tensorflow:TensorSpec", "_unbatch")
    all_reduce = Private("tensorflow:distribute.StrategyExtended", "_replica_ctx_all_reduce")
    read = Private(f"{_DISTRIBUTE}.values:SyncOnReadVariable", "read_value")
    to_tensor = Private(f"{_DISTRIBUTE}.values:SyncOnReadVariable", "_dense_var_to_tensor")
    policy = Private(f"{_DISTRIBUTE}.values:DistributedVariable", "_policy")
    aggregation = Private(f"{_DISTRIBUTE}.values:DistributedVariable", "_aggregation")
    reads_totals = Private(f"{_DISTRIBUTE}.distribute_lib", "in_variable_sync_on_read_context")
    add_op_callback = Private(f"{_PYTHON}.framework.op_callbacks", "add_op_callback")
    remove_op_callback = Private(f"{_PYTHON}.framework.op_callbacks", "remove_op_callback")
    convert = Private("tensorflow:__internal__.autograph", "tf_convert")
    conversion = Private("tensorflow:__internal__.autograph", "control_status_ctx")
    conversion_status = Private(f"{_PYTHON}.autograph.core.ag_ctx:Status", "ENABLED")
    mask = Private("tf_keras:layers.Layer", "_keras_mask")
    trainable = Private("tf_keras:layers.Layer", "_trainable")
    takes_no_rows = Private("tf_keras:layers.BatchNormalization", "_support_zero_size_input")
    train_counter = Private("tf_keras:Model", "_train_counter")
    test_counter = Private("tf_keras:Model", "_test_counter")
    reduction = Private("tf_keras:losses.Loss", "_get_reduction")
    compiled_loss = Private("tf_keras.src.engine.compile_utils:LossesContainer", "__call__")
    reduce = Private("tf_keras.src.utils.losses_utils", "reduce_weighted_loss")
    apply_mask = Private("tf_keras.src.utils.losses_utils", "apply_valid_mask")
    aggregate = Private(_LEGACY_OPTIMIZER, "_aggregate_gradients")
    track = Private("tf_keras.src.metrics.base_metric:Reduce", "update_state")
    metric_function = Private("tf_keras:metrics.MeanMetricWrapper", "_fn")


class DataParallelKeras3:
    """What Keras 3 needs beside DataParallel."""

    make_function = Private("keras:Model", "_make_function")
    build = Private("keras:Model", "_maybe_symbolic_build")
    strategy = Private("keras:Model", "_distribute_strategy")
    epoch_dataset = Private("keras.src.backend.tensorflow.trainer:TFEpochIterator", "_distributed_dataset")
    batch_count = Private("keras.src.trainers.data_adapters.tf_dataset_adapter:TFDatasetAdapter", "num_batches")
    adapted_dataset = Private("keras.src.trainers.data_adapters.tf_dataset_adapter:TFDatasetAdapter", "_dataset")
    own_datasets = Private(f"{_DISTRIBUTE}.input_lib", "DistributedDatasetsFromFunction")
    dataset_strategy = Private(f"{_DISTRIBUTE}.input_lib:DistributedDatasetsFromFunction", "_strategy")
    reduce = Private("keras.src.losses.loss", "reduce_values")
    apply_mask = Private("keras.src.losses.loss", "apply_mask")
    scale = Private("keras.src.losses.loss", "scale_loss_for_distribution")
    unscale = Private("keras.src.losses.loss", "unscale_loss_for_distribution")
    aggregate = Private("keras.src.backend.tensorflow.optimizer:TFOptimizer", "_all_reduce_sum_gradients")
    metric_function = Private("keras:metrics.MeanMetricWrapper", "_fn")
    metric_variables = Private("keras:Metric", "_variables")
    trainable = Private("keras:Layer", "_trainable")


class Runtime:
    """The names for what TensorFlow's runtime does before its first op."""

    start = Private(_CONTEXT, "ensure_initialized")
    has_started = Private(_CONTEXT, "_initialized")
    start_server = Private(_CONTEXT, "enable_collective_ops")
    server = Private(_CONTEXT, "_collective_ops_server_def")
    leader = Private(_CONTEXT, "_collective_leader")
    devices = Private(_CONTEXT, "_logical_devices")
    eager_mode = Private(f"{_PYTHON}.eager.context", "eager_mode")
    first_key = Private("tensorflow:distribute.MirroredStrategy", "_collective_key_base")


class Search:
    """The names for running keras-tuner's oracles and tuners under a coordinator."""

    retrieve = Private("keras_tuner:HyperParameters", "_retrieve")
    step_count = Private(_FLOAT, "_get_n_values")
    step_value = Private(_FLOAT, "_get_value_by_index")
    step_position = Private(_FLOAT, "_to_prob_with_step")
    save_trial = Private("keras_tuner:Oracle", "_save_trial")
    count_failures = Private("keras_tuner:Oracle", "_check_consecutive_failures")
    seed_state = Private("keras_tuner:Oracle", "_seed_state")
    random_state = Private(_BAYESIAN, "_random_state")
    make_model = Private(_BAYESIAN, "_make_gpr")
    free_space = Private(_BAYESIAN, "_nonfixed_space")
    brackets = Private("keras_tuner:oracles.HyperbandOracle", "_brackets")
    round_size = Private("keras_tuner:oracles.HyperbandOracle", "_get_size")
    best_epoch_saver = Private("keras_tuner.src.engine.tuner_utils", "SaveBestEpoch")
    save_best_epoch = Private("keras_tuner.src.engine.tuner_utils:SaveBestEpoch", "_save_model")


class TfKerasSearch:
    """The names for tuning tf_keras models while Keras 3 is installed."""

    keras_of_tuner = Private("keras_tuner.src.engine.tuner", "keras")
    keras_of_results = Private("keras_tuner.src.engine.tuner_utils", "keras")
    recompile = Private("keras_tuner:Tuner", "_override_compile_args")
    user_metrics = Private("tf_keras.src.engine.compile_utils:MetricsContainer", "_user_metrics")


def listed(*groups: type) -> list[Private]:
    return [each for group in groups for each in vars(group).values() if isinstance(each, Private)]
