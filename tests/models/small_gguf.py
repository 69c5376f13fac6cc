"""Converts the smallest SmolLM2 for llama-server, which reads only GGUF."""

import json
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(target):
    import gguf
    import huggingface_hub
    import numpy
    import safetensors

    folder = Path(
        huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["*.safetensors", "config.json", "tokenizer*.json"]
        )
    )
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    file = gguf.GGUFWriter(target, "llama")
    for add, field in {
        file.add_block_count: "num_hidden_layers",
        file.add_context_length: "max_position_embeddings",
        file.add_embedding_length: "hidden_size",
        file.add_feed_forward_length: "intermediate_size",
        file.add_head_count: "num_attention_heads",
        file.add_head_count_kv: "num_key_value_heads",
        file.add_layer_norm_rms_eps: "rms_norm_eps",
        file.add_rope_freq_base: "rope_theta",
    }.items():
        add(config[field])

    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(file, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        raw = numpy.frombuffer(tensor["data"], numpy.uint8)
        weights = gguf.dequantize(raw, gguf.GGMLQuantizationType.BF16).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        precision = numpy.float32 if weights.ndim == 1 else numpy.float16
        file.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.astype(precision))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
