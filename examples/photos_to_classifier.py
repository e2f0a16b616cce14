"""Train an image classifier on a directory with one subdirectory per class, and serve it.

    python examples/photos_to_classifier.py photos
    curl --data-binary @new.jpg localhost:8000

It needs the extra `onnx`. The server itself uses neither torch nor fx.
"""

import io
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
from PIL import Image, ImageOps

import fx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def train_classifier(directory):
    embedder = fx.ImageEmbedder("timm/vit_small_patch14_dinov2.lvd142m")
    embeddings = fx.Model.of(embedder).read(directory)  # labeled by subdirectory
    fx.export(fx.Model.of(embedder, fx.LDA().fit(embeddings)), "classifier.onnx")


def create_server(port):
    session = onnxruntime.InferenceSession("classifier.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                image = ImageOps.exif_transpose(Image.open(io.BytesIO(body)))
                pixels = np.asarray(image.convert("RGB"))
            except (OSError, Image.DecompressionBombError):
                return self.send_error(400, "The request body must be an image")
            [[probabilities]] = session.run(["probabilities"], {"images": pixels[None]})
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(dict(zip(classes, probabilities.tolist(), strict=True))).encode()
            )

    return HTTPServer(("127.0.0.1", port), Handler)


def main(directory, port=8000):
    train_classifier(directory)
    print(f"Saved classifier.onnx. POST an image to localhost:{port}")
    return create_server(port)


if __name__ == "__main__":
    main(sys.argv[1]).serve_forever()
