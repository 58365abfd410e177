"""A random LLaVA with the real tokenizer, built and saved by transformers."""

import shutil

import synthetic


def save_llava(folder, real_files):
    model = synthetic.random_weights(synthetic.config("tiny", image_size=336))
    model.save_pretrained(folder)
    for name in (
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "preprocessor_config.json",
    ):
        shutil.copyfile(real_files / name, folder / name)
    return folder
