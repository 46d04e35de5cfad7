"""The constants of `auto`. A recipe or `--method-options` may set each one, and config.yaml records them.

Scores are on the common scale, that of a sigmoid head.
"""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from sfodkit.selection.selector import SelectionConfig, UnitFloat


class AutoConfig(SelectionConfig):
    """The constants of `auto`: holdout split, TTA views, model selection, schedule, soft targets and losses."""

    min_lift: float = Field(1.7, ge=1, description="Minimum rescaling factor of targets; a missed view scores 0.")
    steps_per_root_image: PositiveFloat = Field(44.0, description="Steps per square root of the training image count.")
    max_steps_per_image: PositiveInt = Field(20, description="Maximum steps per training image, against overfitting.")
    max_steps: PositiveInt = Field(1500, description="Maximum default number of steps.")
    steps_per_round: PositiveInt = Field(220, description="Approximate number of steps between relabellings.")
    round_images: PositiveInt = Field(320, description="Maximum images labelled per round and process.")
    faint_min_score: UnitFloat = Field(0.03, description="Replaces `min_score` for an under-confident detector.")
    adabn_margin: PositiveFloat = Field(2.0, description="View quality ratio at which such a detector uses AdaBN.")
    adabn_agreement: UnitFloat = Field(0.12, description="Minimum source agreement with the AdaBN ensemble.")
    adabn_min_score: UnitFloat = Field(0.22, description="Replaces `min_score` after AdaBN.")
    max_class_lift: float = Field(2.0, ge=1, description="Maximum additional rescaling factor of one class's targets.")
    anchor_weight: NonNegativeFloat = Field(0.15, description="Weight of source distillation on the target crops.")
    replay_weight: NonNegativeFloat = Field(0.6, description="Weight of source distillation on the replay images.")
    replay_batch: PositiveInt = Field(3, description="Replay images per step.")
    max_logit_change: PositiveFloat = Field(0.08, description="Maximum change of the top logits per step and layer.")
    damping_softness: PositiveFloat = Field(0.3, description="Preconditioner knee, relative to the mean eigenvalue.")
    labelled_share: UnitFloat = Field(0.35, description="With `--labelled`: maximum labelled fraction after round 1.")
    labelled_boldness: NonNegativeFloat = Field(4.0, description="With `--labelled`: maximum relative step increase.")
    labelled_retention: UnitFloat = Field(0.65, description="With `--labelled`: replaces `min_retention`.")
    labelled_zooms: tuple[PositiveFloat, ...] = Field(
        (1.0, 1.4), min_length=1, description="With `--labelled`: scales of the teacher's TTA views."
    )
    labelled_turns: UnitFloat = Field(0.5, description="With `--labelled`: maximum fraction of rotated crops.")
    labelled_averages: tuple[UnitFloat, ...] = Field(
        (0.25, 0.35, 0.5), description="With `--labelled`: replaces `source_averages`."
    )
    source_averages: tuple[UnitFloat, ...] = Field(
        (0.25, 0.5), description="Source weights of the averaged candidates."
    )
