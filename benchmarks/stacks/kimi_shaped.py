"""Remote code in the shape of Kimi K2.5, as KT needs it for INT4: a DeepSeek-V3 inside another model."""

import transformers
from transformers import DeepseekV3Config, GenerationMixin, PreTrainedModel
from transformers import PretrainedConfig as Config


class KimiK25Config(Config):
    model_type = "kimi_k25"
    sub_configs = {"text_config": DeepseekV3Config}  # noqa: RUF012

    def __init__(self, text_config=None, **kwargs):
        self.text_config = DeepseekV3Config(**text_config or {})
        super().__init__(**kwargs | {"vision_config": Config()})


class KimiK25ForConditionalGeneration(PreTrainedModel, GenerationMixin):
    config_class = KimiK25Config
    supports_gradient_checkpointing = _supports_sdpa = True
    _no_split_modules = ("DeepseekV3DecoderLayer",)

    def __init__(self, config):
        super().__init__(config)
        # KT patches a class of this name in this module, taking it for Kimi's own.
        self.language_model = transformers.DeepseekV3ForCausalLM(config.text_config)
        self.post_init()

    def get_input_embeddings(self):
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self):
        return self.language_model.get_output_embeddings()

    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        return self.language_model(input_ids, attention_mask, labels=labels, **kwargs)
