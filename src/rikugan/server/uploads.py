"""Images that clients have attached, kept in memory by the hash of their bytes. Past the budget, the oldest goes."""

from __future__ import annotations

import hashlib
import threading

from rikugan.model.images import preview, read_image
from rikugan.server.common_messages import Attachment
from rikugan.server.errors import NotFoundError
from rikugan.server.messages import UploadedImage
from rikugan.server.settings import MOST_IMAGE_BYTES


class ImageStore:
    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def put(self, data: bytes) -> UploadedImage:
        image, key = read_image(data), hashlib.sha256(data).hexdigest()[:24]
        with self._lock:
            self._files.pop(key, None)
            self._files[key] = data
            while sum(map(len, self._files.values())) > MOST_IMAGE_BYTES:
                del self._files[next(iter(self._files))]
        return UploadedImage(id=key, width=image.width, height=image.height, preview=preview(image))

    def get(self, attachment: Attachment) -> bytes:
        data = self._files.get(attachment.id)
        if data is None:
            raise NotFoundError(f"This server no longer has the image {attachment.name}. Attach it again.")
        return data
