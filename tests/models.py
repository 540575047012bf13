"""The models that tests use. Run this file to download the public ones, for a later run with no network."""

from mbt_stages.weights import download

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "ibm-granite/granite-4.0-350m"
LLMLINGUA = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"

TOY_WORDS = ["<unk>", "<end>", "<answer>", "</answer>", "yes", "no", "maybe"]
TOY_TEMPLATE = "{% for m in messages %}{{ m.content }} <end> {% endfor %}{% if add_generation_prompt %}maybe{% endif %}"


def save_random_model(folder, tokenizer, kind="llama", **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | tokens | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_toy_model(folder):
    """A random model with seven words. It trains in milliseconds, and sometimes answers by chance."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(TOY_WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", eos_token="<end>")
    tokenizer.add_tokens(["<answer>", "</answer>"])
    tokenizer.chat_template = TOY_TEMPLATE
    return save_random_model(folder, tokenizer)


if __name__ == "__main__":
    for model in (STUDENT, JUDGE, LLMLINGUA):
        download(model)
