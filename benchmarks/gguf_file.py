"""A Llama checkpoint with SmolLM2's tokenizer as a float32 GGUF file. llama.cpp's own converter needs PyTorch."""

import json

import gguf
import mlx.core as mx
import numpy as np
from transformers import AutoTokenizer


def write(folder, target):
    config, words = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    file = gguf.GGUFWriter(target, "llama")
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(heads["q_proj"])
    file.add_head_count_kv(heads["k_proj"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])

    vocabulary = words["model"]["vocab"]
    tokens, control = (
        sorted(vocabulary, key=vocabulary.get),
        {t["content"] for t in words["added_tokens"]},
    )
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    file.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in words["model"]["merges"]]
    )
    file.add_eos_token_id(config["eos_token_id"])
    file.add_add_bos_token(False)
    file.add_chat_template(AutoTokenizer.from_pretrained(folder).chat_template)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in mx.load(str(folder / "model.safetensors")).items():
        array = np.array(tensor.astype(mx.float32))
        count = heads.get(name.split(".")[-2])
        if count:
            # llama.cpp rotates neighbouring rows, where the checkpoint pairs a head's halves.
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        # mlx-vlm saves a text model's weights under a prefix.
        bare = name.removeprefix("language_model.")
        file.add_tensor(names.get_name(bare, try_suffixes=(".weight",)), array)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return target
