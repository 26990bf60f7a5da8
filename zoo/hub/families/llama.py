"""Dense Llama, as a source for upcycling."""

from zoo.hub.family import Family

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults={"max_position_embeddings": 2048, "attention_bias": False},
    keys={"intermediate_size": "dense_dim", "attention_bias": ("attention.qkv_bias", "attention.out_bias")},
    fixed={"attention.qk_norm": "none"},
    read=lambda hf: {"dense_layers": tuple(range(hf["num_hidden_layers"]))},
)
