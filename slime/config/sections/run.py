"""Options for what a run shows and writes."""

from typing import Literal

from slime.config.section import Section, option


class LoggingConfig(Section):
    """Logging"""

    use_tensorboard: bool = option(False, "Also log to TensorBoard, in $TENSORBOARD_DIR or the run's folder.")
    tb_project_name: str | None = option(None, "Log under tensorboard_log/, in a folder of this name.")
    tb_experiment_name: str | None = option(None, "The subfolder of --tb-project-name.")
    use_wandb: bool = option(False, "Also log to Weights & Biases.")
    wandb_project: str | None = option(None, "The project.")
    wandb_group: str | None = option(None, "The group, which also names the run.")
    wandb_random_suffix: bool = option(True, "Add no suffix to the run's name.", flag="--disable-wandb-random-suffix")
    wandb_run_id: str | None = option(None, "Log into the run of this id, which may exist. Default: a new run.")
    wandb_team: str | None = option(None, "The entity.")
    wandb_key: str | None = option(None, "The API key. It is never logged or stored.", repr=False)
    wandb_host: str | None = option(None, "The address of your own server.")
    wandb_mode: Literal["online", "offline", "disabled"] | None = option(None, "Default: $WANDB_MODE, or online.")
    wandb_dir: str | None = option(None, "For W&B's files. Default: the run's folder.")
    log_passrate: bool = option(False, "Log pass@k of the training groups.")
    log_reward_category: str | None = option(None, "Log the share of each value of this entry of the reward dicts.")
    log_multi_turn: bool = option(False, "Log turns, and lengths with and without tool output.")


class RunConfig(Section):
    """Run"""

    run_dir: str | None = option(None, "Folder for config, metrics and logs. Default: a new one under runs/.")
    show_samples: int = option(0, "Print this many answers of the first round and of the last.", ge=0)
    start_rollout_id: int | None = option(None, "The first round. Default: that after the checkpoint, or 0.", ge=0)
    ci_test: bool = option(False, "Stop unless the first KLs are zero, and the gap to the engine is below 0.1.")
    dry_run: bool = option(False, "Check the flags, print them as JSON, and stop.")
