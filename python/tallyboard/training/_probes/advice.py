"""What a Monitor says when training runs where its hooks cannot see it."""

UNSEEN_VALIDATION = (
    "none are logged, since no layer was seen to run. Evaluate the same module, compiled or not, "
    'that the Monitor was given, or pass skip=["activations"]'
)
UNSEEN_LAYERS = (
    "none are logged, since no layer was seen to run. If the model is compiled, give the Monitor "
    "what torch.compile returned, and with inside_compiled=True make the Monitor before the "
    "model's first call. With CUDA graphs, run due steps without the graph. Calls under torch.func "
    'are never seen. Or pass skip=["activations"]'
)
COMPILED_TOO_EARLY = (
    "the layers inside it are not logged, since it was compiled before the Monitor was made, or "
    "shares its graph with an unwatched model. Make the Monitor before the model's first call, or "
    "set torch._dynamo.config.skip_nnmodule_hook_guards = False before compiling"
)
CAPTURED_TAPS = (
    "this layer and others are not logged, since torch has put their taps into a CUDA graph, where "
    'they never run. Upgrade torch, or compile without mode="reduce-overhead"'
)
TORCH_TOO_OLD = (
    "those inside compiled code are not logged, since this version of torch cannot hook them "
    "safely. Upgrade torch, or pass activation_gradients=False"
)
LIST_OF_SAMPLES = (
    "it is not logged, since the model's first input seems to be a list of samples. Pass "
    "batch_size= to on_batch_end"
)
DEEPSPEED_WITHOUT_ENGINE = (
    "no gradients, update ratios, weights or learning rates are logged, since DeepSpeed keeps "
    "them. Give the Monitor the engine that deepspeed.initialize returns"
)
DEEPSPEED_RECORDER = (
    "under DeepSpeed it records the layers' outputs, but no gradients, which would have to be "
    "gathered at every step"
)
DEEPSPEED_FINGERPRINTS = (
    "under DeepSpeed only inputs and the layers' outputs have them, and no weights or their "
    "gradients"
)
UNSEEN_FINGERPRINTS = (
    "inputs and outputs have none, since no layer was seen to run. If the model is compiled, give "
    "the Monitor what torch.compile returned. With CUDA graphs, run due steps without the graph"
)
FINGERPRINTS_WITHOUT_OPTIMIZER = (
    "the gradients have none, since they are gone at on_batch_end; pass the optimizer to the "
    "Monitor"
)
UNSEEN_OPTIMIZER = (
    "the weights change, but optimizer.step() is not seen to run, so no gradients, update ratios "
    "or learning rates are logged. If the optimizer has been replaced, give the Monitor a function "
    "that returns the current one. With CUDA graphs, run due steps without the graph"
)
