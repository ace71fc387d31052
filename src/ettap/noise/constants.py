"""Every constant that a verdict depends on, with its reason. This module imports no torch.

What was measured on one backend is not here: it is that backend's `Arithmetic`. A unit is the
largest relative error of one rounding: 2⁻²⁴ in fp32, 2⁻¹¹ in fp16 and 2⁻⁸ in bf16.
"""

from typing import NamedTuple


class Format(NamedTuple):
    """The constants for one float type."""

    operand_units: int
    """How far an operator's inputs are perturbed: what it rounds on the way to its result."""
    result_units: int
    """How far its result is. In fp32 this leaves room for fast versions of exp, erf and the like;
    in half precision those are computed in fp32."""
    model_units: int
    """The most of either in a run of a whole model, where no kernel is always at its worst."""
    harmless_db: float
    """Outputs this close to each other differ by a few roundings: `result_units` of them."""
    half_the_digits_db: float
    """Where every stretch is right, outputs this close need no further explanation."""
    near_db: float
    """Outputs further off than this are never called healthy: by 2%, or by 10% in 16 bits."""


FORMATS = {
    "float64": Format(4096, 4096, 4096, 246.0, 160.0, 34.0),
    "float32": Format(256, 256, 16, 96.0, 72.0, 34.0),
    "float16": Format(2, 4, 4, 54.0, 34.0, 20.0),
    "bfloat16": Format(1, 3, 3, 38.0, 34.0, 20.0),
}

# The bounds on an excuse.
MOST_FLOAT_LOSS = 0.02
"""Rounding never excuses more of a float layer's signal. It is five roundings of bf16."""
MOST_QUANTIZED_LOSS = 0.1
"""A quantized layer that is off by more than this, and by more than a step, is not vouched for."""
LOSSY_DB, QUANTIZED_LOSSY_DB = 34.0, 20.0
"""The same two shares, as the SQNR below which outputs suffer."""
FEW_ELEMENTS = 16
"""An output with fewer may be small by chance, so its error is held against its largest call."""
MAIN_SOURCE_DB = 6.0
"""An error is the main source of the outputs' if it alone makes half of that."""
BLOWN_UP_DB = 20.0
"""An error that grows tenfold on its way to the outputs is blown up."""
SURELY_RIGHT_DB = 100.0
"""Two graphs whose outputs are this close agree better than one fp32 layer must."""
SAME_FAULT_DB = 20.0
"""Two wrong results are one fault if they are ten times nearer to each other than to PyTorch."""
GARBAGE_DB = -20.0
"""An input that is off by ten times its size may overflow a layer that is right."""
FP32_DB = 90.0
"""No 16-bit arithmetic comes this close, so a backend that does computes in fp32."""

# Holding an error against the perturbed runs.
ELEMENT_MARGIN = 4
"""One element may be this far past what the runs moved it by, since they are few."""
CHANNEL_MARGIN, LEAST_IN_A_CHANNEL = 1.5, 16
"""Chance evens out over a channel of that many elements, so its margin is smaller."""
CHANCE_SIGMAS = 3
"""The whole error may exceed a run's by this many standard deviations of that figure."""
LONE_RUNS, MOST_PAIRS, MOST_MODEL_PAIRS = 2, 16, 8
"""How many runs are drawn before an error counts as unexplained: of a stretch, and of a model."""
NARROW_SUM_DRIFT = 1 / 4
"""In half precision, terms of one sign are all rounded one way: units of error for each term."""
HALF_SINE_ERROR = 2**-7
"""A backend that approximates may be this far off in a half-precision sine, as Vulkan allows."""
HALF_LOG_ERROR, LARGEST_HALF_DIVISOR = 2**-7, 2**14
"""Vulkan allows that much in the log of 0.5 to 2, and bounds no division by a larger number."""
FP16_TINY = 2.0**-14
"""The least normal fp16 number. Arm flushes what lies below it."""
LEAST_FLUSH_DB = FORMATS["float16"].harmless_db
"""A flush below this is more than a few roundings, and a later layer may magnify it."""
INNER_FLUSH = 3
"""An activation may lose that many of those: hardswish multiplies x / 6 by about 3."""

# Quantization.
OWN_SCALE_STEPS = 0.6
"""Rounding to a step errs by 0.29 steps (RMS). A backend with a scale of its own does so afresh."""
SIMULATED_SLACK = 0.25
"""In steps: at the end of 8 bits, fp16 moves a value and its scale by an eighth each."""
DYNAMIC_SLACK = 1 / 128
"""In steps: how far from a tie a value may be rounded the other way, where the scale is known."""
BINS_IN_A_STEP = 64
"""Values this near to each other are rounded alike, as in the flat regions of a photograph."""
WEIGHT_TIE_UNITS = 8
"""A backend that divides by a scale, where PyTorch multiplies, may break a tie otherwise."""
MOST_PAIRS_TRIED, MOST_PAIRS_CHOSEN = 8, 2
"""How many of a stretch's Q/DQ pairs are tried without: one by one, and in all combinations."""
CLEARLY, LEAST_EVIDENCE = 2**0.5, 64
"""Errors add in squares, so by this factor, over that many elements, one share is the most."""
ON_A_STEP = 1e-3
"""A dequantized value is this near to a whole number of steps."""

# A tap that is not what the next layer read.
LONGEST_BYPASS = 4
"""How many wrong taps in a row a stretch is continued through."""
LEAST_LEVERAGE, MOST_FOLLOWED = 1 / 3, 0.75
"""If a tap's error would make that share of a reader's, and it shows less than this much of it,
it read another value."""
LEAST_FOLLOWED = 0.25
"""A value follows a tap if it shows about all of its error, and beyond chance more than this."""
VOID_TAP_LOSS = 0.5
"""A tap that is this far off, as an unwritten one is, does not tell what a wrong reader got."""

# Loss against the float model.
USELESS_DB = 10.0
"""Below this the error is a third of the signal, and no model is called healthy unasked."""
VERY_DIFFERENT = 8.0
"""A range that is this much wider than most values need costs them three of their eight bits."""
MOST_LOSSES_TRIED, MOST_LOSSES_EXPLAINED, MOST_CALLS_RANKED = 96, 8, 4
"""Each try is an eager run of that many calls. Each explanation takes two more."""
MOST_CELLS_MAPPED, MOST_CALLS_MAPPED = 32, 8
"""Of a language model's heat map. Each role, block and cell is an eager run of that many calls."""
MAX_KL = 0.5
"""In nats. Above it, small language models begin to lose more than a third of their right answers.
benchmarks/kl_limit.py measures that."""
SURE_BY = 2.0
"""Standard errors."""

# Limits on searches. Past them the verdict is no better, only less precise.
MOST_HARMS_TRIED, MOST_EFFECTS_TRIED = 64, 8
"""Each try is one eager run of the model: for a verdict, or only to say what a culprit does."""
MOST_HIDING_TAPS = 4
"""Each is found by a bisection, with a build for each step."""

# Remarks.
FP16_MAX, NEAR_OVERFLOW = 65504.0, 4.0
"""A value within that factor of the largest fp16 number is pointed out."""
NEAR_INNER_OVERFLOW = 2.0
"""The same for a value inside a layer, which only a simulator sees."""
SUSPICIOUSLY_MANY = 3
"""If all of this many products are wrong, a mix-up of files is likelier than a fault."""
