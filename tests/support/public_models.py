"""Small public models, fetched into the Hugging Face cache on first use.

Their files are named here, since a mirror of the Hub may serve a model's files and not its listing.
"""

from huggingface_hub import hf_hub_download

COMMON = (
    "config.json model.safetensors tokenizer.json tokenizer_config.json special_tokens_map.json"
)
MODELS = {
    "smollm": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "generation_config.json merges.txt vocab.json",
    ),
    "smolvlm": (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "generation_config.json merges.txt vocab.json added_tokens.json chat_template.json "
        "preprocessor_config.json processor_config.json",
    ),
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "vocab.txt modules.json 1_Pooling/config.json config_sentence_transformers.json "
        "sentence_bert_config.json",
    ),
}


CROSS_ENCODER = ("cross-encoder/ms-marco-MiniLM-L6-v2", "vocab.txt")
WHISPER = ("openai/whisper-tiny", "generation_config.json preprocessor_config.json")


def link_model(name, folder):
    link_files(*MODELS[name], folder)


def link_files(model_id, own_files, folder):
    for file in [*COMMON.split(), *own_files.split()]:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).symlink_to(hf_hub_download(model_id, file))
