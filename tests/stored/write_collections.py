"""Write the `collections` directory. Run with fx at commit e32782b on PYTHONPATH.

That version ignored `crop_mode="border"`, `truncate_dim` and the memory layout of feature maps, and
scaled each 16-bit image separately. Rows appended to its outputs must use the same settings.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from safetensors.torch import save_file

sys.path.append(str(Path(__file__).parents[1] / "support"))
import sentence_model

output_directory = Path(__file__).with_name("collections")
shutil.rmtree(output_directory, ignore_errors=True)
for name in ("timm", "photos"):
    (output_directory / name).mkdir(parents=True)
model_arguments = {"depths": [1] * 4, "dims": [4] * 4, "conv_mlp": False}
model = timm.create_model("convnext_atto", num_classes=2, **model_arguments)
pretrained_config = model.pretrained_cfg | {"crop_mode": "border"}
config = {"architecture": "convnext_atto", "num_classes": 2, "model_args": model_arguments}
(output_directory / "timm/config.json").write_text(
    json.dumps(config | {"pretrained_cfg": pretrained_config})
)
save_file(model.state_dict(), output_directory / "timm/model.safetensors")
for max_intensity in (1000, 4000):
    pixels = np.random.default_rng(0).integers(0, max_intensity, (6, 12)).astype(np.uint16)
    Image.fromarray(pixels).save(output_directory / f"photos/{max_intensity}.png")
sentence_model.write_sentence_model(output_directory / "sentences")
sentence_config = {"truncate_dim": 4}
(output_directory / "sentences/config_sentence_transformers.json").write_text(
    json.dumps(sentence_config)
)
(output_directory / "texts.csv").write_text("id,body\n1,red fox\n2,brown hen\n")
for command in (
    "photos --weights timm --layer stages.0.blocks.0.norm --out photos.parquet",
    "texts.csv --weights sentences --out texts.parquet",
):
    argv = [sys.executable, "-m", "fx", "embed", *command.split(), "--precision", "float32"]
    subprocess.run(argv, cwd=output_directory, check=True)
