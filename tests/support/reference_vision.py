"""Run by the Python with transformers, on FOLDER PICTURE... What the tests compare goes beside FOLDER."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

folder, *pictures = map(Path, sys.argv[1:])
torch.set_grad_enabled(False)
torch.manual_seed(0)
model, faults = transformers.AutoModelForImageTextToText.from_pretrained(
    folder, dtype=torch.float32, output_loading_info=True
)
assert not any(faults.values()), faults
processor, found = transformers.AutoProcessor.from_pretrained(folder), {}
for number, picture in enumerate(pictures):
    content = [{"type": "image"}, {"type": "text", "text": "Describe it."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(picture)], return_tensors="pt")
    ids = inputs["input_ids"]
    found[f"ids{number}"], found[f"pixels{number}"] = ids[0], inputs["pixel_values"][0].permute(0, 2, 3, 1)
    found[f"logits{number}"] = model(**inputs).logits[0]
    found[f"reply{number}"] = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :]
for each in (model, processor):
    each.save_pretrained(folder.with_name("again"))

described = {
    key: value for key, value in model.config.to_dict().items() if key not in ("model_type", "architectures")
}
described["vision_config"].pop("model_type")
newer = transformers.SmolVLMForConditionalGeneration(transformers.SmolVLMConfig(**described))
newer.load_state_dict(model.state_dict())
torch.testing.assert_close(newer(**inputs).logits, model(**inputs).logits)
newer.save_pretrained(folder.with_name("newer"))

sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
siglip = transformers.SiglipModel(
    transformers.SiglipConfig(
        text_config=sizes | {"vocab_size": 8}, vision_config=sizes | {"image_size": 12, "patch_size": 2}
    )
)
for weight in siglip.parameters():
    weight += 0.1 * torch.randn_like(weight)
siglip.save_pretrained(folder.with_name("siglip"))
pixels = torch.randn(2, 3, 12, 12)
found |= {"pixels": pixels.permute(0, 2, 3, 1), "patches": siglip.vision_model(pixels).last_hidden_state}
np.savez(folder.with_name("found.npz"), **found)
