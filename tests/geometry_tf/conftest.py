from tests.geometry.conftest import coco

__all__ = ["coco"]
