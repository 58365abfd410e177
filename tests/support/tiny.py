"""Random LLaVAs, built and saved by transformers."""

import shutil

import synthetic


def save_llava(folder, real_files):
    model = synthetic.random_llava(synthetic.config("tiny", image_size=336))
    model.save_pretrained(folder)
    for name in (
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "preprocessor_config.json",
    ):
        shutil.copyfile(real_files / name, folder / name)
    return folder


def save_toy(folder):
    config = synthetic.config("tiny", vocabulary=1000)
    synthetic.random_llava(config).save_pretrained(folder)
    synthetic.write_processor(folder, config)
    return folder
