"""Tiny configurations of well-known models, with random weights, and batches for them."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

WORDS, WIDTH = 96, 32


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(WORDS, WIDTH, padding_idx=0)
        self.lstm = torch.nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(2 * WIDTH, 3)

    def forward(self, input_ids):
        return {"logits": self.head(self.lstm(self.embed(input_ids))[0])}


def model(name):
    torch.manual_seed(0)
    if name == "lstm":
        return Tagger().eval()
    hf = pytest.importorskip("transformers", reason="transformers is not installed")
    block = dict(hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=2)
    block |= dict(intermediate_size=2 * WIDTH)
    words = dict(vocab_size=WORDS, bos_token_id=1, eos_token_id=2)
    t5 = dict(d_model=WIDTH, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0)
    resnet = dict(embedding_size=16, hidden_sizes=[16, 64], depths=[1, 1], layer_type="basic")
    cls, options = {
        "bert": ("BertForSequenceClassification", block | words | {"max_position_embeddings": 16}),
        "gpt2": ("GPT2LMHeadModel", dict(n_embd=WIDTH, n_layer=1, n_head=2, **words)),
        "llama": ("LlamaForCausalLM", block | words | {"num_key_value_heads": 1}),
        "t5": ("T5ForConditionalGeneration", t5 | {"vocab_size": WORDS}),
        "vit": ("ViTForImageClassification", block | {"image_size": 16, "patch_size": 8}),
        "resnet": ("ResNetForImageClassification", resnet),
    }[name]
    cls = getattr(hf, cls)
    return cls(cls.config_class(**options)).eval()


def batch(name, size, length):
    """Keyword inputs. Some rows are padded, and some tokens are the padding token."""
    if name in ("vit", "resnet"):
        return {"pixel_values": torch.randn(size, 3, 16, 16 if name == "vit" else 12 + length)}
    ids = torch.randint(3, WORDS, (size, length))
    mask = torch.arange(length) < length - torch.arange(size)[:, None] % 3
    inputs = {"input_ids": ids * mask}
    if name != "lstm":
        inputs["attention_mask"] = mask.long()
    if name == "t5":
        inputs["decoder_input_ids"] = torch.randint(3, WORDS, (size, length - 1))
    return inputs


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)
