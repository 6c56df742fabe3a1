"""Images that clients have attached, which the store keeps."""

from __future__ import annotations

from rikugan.model.inputs.images import preview, read_image
from rikugan.server.common_messages import Attachment
from rikugan.server.errors import NotFoundError
from rikugan.server.messages import UploadedImage
from rikugan.store.artifacts import Store
from rikugan.store.images import get_image, put_image


class ImageStore:
    def __init__(self, store: Store) -> None:
        self._store = store

    def put(self, data: bytes) -> UploadedImage:
        image, key = read_image(data), put_image(self._store, data)
        return UploadedImage(id=key, width=image.width, height=image.height, preview=preview(image))

    def get(self, attachment: Attachment) -> bytes:
        data = get_image(self._store, attachment.id)
        if data is None:
            raise NotFoundError(f"This server no longer has the image {attachment.name}. Attach it again.")
        return data
