"""The default allowlist for transformers. It has no loader, pipeline, retriever or hub helper."""

from recordable.integrations.transformers.private import IS_RELEASE_4
from recordable.trust.allowlist import allow
from recordable.trust.versions import watch_version

_REOPENING = "Cpm M2M100 Marian Siglip Speech2Text"
if IS_RELEASE_4:
    _REOPENING += """
        Albert Barthez BertGeneration BigBird Camembert ErnieM FNet GPTSw3 MBart50 MT5 Pegasus Reformer RemBert
        SPM SpeechT5 T5 Udop XLMProphetNet XLNet
    """
REOPEN_THEIR_FILES = tuple(f"{name}Tokenizer" for name in _REOPENING.split())
"""Their `__setstate__` reads a stored path, so they are not allowlisted, and have a codec that avoids it."""

_NAME = r"_?[a-z]?[A-Z]\w*"
_CLASS = rf"(?!({'|'.join(REOPEN_THEIR_FILES)}|BertJapaneseTokenizer)$){_NAME}"
_FAMILY = r"models\.(?!auto\.)\w+"
_MODELING = rf"{_FAMILY}\.(modeling_\w+|quant_modules|vision|perceiver)"
_GENERATING = "prepare_inputs_for_generation|_prepare_encoder_decoder_kwargs_for_generation"

allow(
    "transformers",
    # Layers, and the functions and methods that some keep as attributes.
    rf"{_MODELING}\.{_CLASS}",
    rf"{_MODELING}\.{_NAME}\.(compute_default_rope_parameters|load_hook|num_patches|int_gelu|{_GENERATING})",
    rf"{_MODELING}\.(multi_scale_deformable_attention\w*|mlstm_\w+|wrap_chunkwise_\w+)",
    r"models\.ibert\.quant_modules\.\w+Function\.apply",
    rf"activations\.{_NAME}(\._\w+_python)?",
    r"pytorch_utils\.Conv1D",
    rf"(modeling_layers|time_series_utils|loss\.loss_\w+)\.{_NAME}",
    r"modeling_rope_utils\._compute_\w+_parameters",
    r"backbone_utils\.BackboneType",
    rf"generation\.utils\.GenerationMixin\.({_GENERATING})",
    # How `from_pretrained` renamed the weights, which `save_pretrained` undoes.
    rf"core_model_loading\.{_NAME}",
    # Configs.
    rf"({_FAMILY}\.(generation_)?configuration_\w+|(generation\.)?configuration_utils)\.{_CLASS}",
    r"integrations\.heterogeneity\.configuration_utils\._HeterogeneitySpec",
    # Tokenizers and processors.
    rf"{_FAMILY}\.(tokenization|processing|(image|video)_processing|feature_extraction)_\w+\.{_CLASS}",
    rf"tokenization_(python|utils|utils_base|utils_fast|utils_tokenizers|utils_sentencepiece)\.{_NAME}",
    r"image_utils\.(SizeDict|ChannelDimension|AnnotationFormat)",
    r"utils\.generic\.(PaddingStrategy|TensorType)",
    r"data\.data_collator\.((Default)?DataCollator\w*|default_data_collator)",
    # What they return.
    rf"(modeling_outputs|cache_utils)\.{_NAME}",
    r"(feature_extraction_utils|image_processing_base)\.BatchFeature",
    # Optimizers and schedules.
    rf"optimization\.({_NAME}|_get_\w+_lambda)",
)

# A minor release may rename a layer's attributes, and no constructor runs to set the new ones.
watch_version("transformers", 2)
