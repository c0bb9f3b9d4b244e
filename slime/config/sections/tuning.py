"""Options for training less than the whole model."""

from slime.config.section import Section, option


class TuningConfig(Section):
    """LoRA and frozen parameters"""

    lora_rank: int = option(0, "Freeze the model, and train LoRA adapters of this rank; 0 is off.", ge=0)
    lora_alpha: float | None = option(None, "An adapter's update is scaled by this over the rank. Default: 16.", gt=0)
    target_modules: list[str] | None = option(
        None, "Linear layers that get an adapter, by Hugging Face or Megatron name. Default: all-linear."
    )
    exclude_modules: list[str] | None = option(None, "Linear layers that get none, named in the same way.")
    lora_adapter_path: str | None = option(None, "Start from this PEFT adapter, with its rank, alpha and modules.")
    freeze_params_name_list: list[str] | None = option(
        None, "Freeze the parameters in whose Megatron names one of these regular expressions is found."
    )
    only_train_params_name_list: list[str] | None = option(None, "Freeze all parameters but those.")

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)
