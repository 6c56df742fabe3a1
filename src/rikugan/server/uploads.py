"""Images that clients have attached, kept in memory by the hash of their bytes. Past the budget, the oldest goes."""

from __future__ import annotations

import hashlib

from rikugan.model.inputs.images import preview, read_image
from rikugan.server.common_messages import Attachment
from rikugan.server.errors import NotFoundError
from rikugan.server.kept import Kept
from rikugan.server.messages import UploadedImage
from rikugan.server.settings import MOST_IMAGE_BYTES


class ImageStore:
    def __init__(self) -> None:
        self._files = Kept[str, bytes](MOST_IMAGE_BYTES, len)

    def put(self, data: bytes) -> UploadedImage:
        image, key = read_image(data), hashlib.sha256(data).hexdigest()[:24]
        self._files.put(key, data)
        return UploadedImage(id=key, width=image.width, height=image.height, preview=preview(image))

    def get(self, attachment: Attachment) -> bytes:
        data = self._files.get(attachment.id)
        if data is None:
            raise NotFoundError(f"This server no longer has the image {attachment.name}. Attach it again.")
        return data
