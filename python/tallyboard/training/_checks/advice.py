"""What a fault does to training, and its usual fix. These sentences end the warnings."""

AFTER_NAN_IN_A_LOSS = (
    "An update from such values spoils the weights for good. The usual causes are a learning rate "
    "that is too high, an overflow in float16, a division by zero and bad data."
)
AFTER_NAN_IN_A_METRIC = (
    "Whatever depends on it is wrong too. Look for a division by zero, as of an empty batch."
)
AFTER_SPIKE = (
    "A spike can undo much training. Lower the learning rate, clip the gradients, or look at the "
    "data of that step."
)
AFTER_STALL = "A skipped step trains nothing. Run the part that overflows in float32 or bfloat16."
