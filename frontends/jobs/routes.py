"""The routes of video and image jobs."""

from functools import partial
from typing import TYPE_CHECKING

from starlette.routing import Route

from frontends.jobs import images, videos
from frontends.store.store import Store

if TYPE_CHECKING:
    from frontends.process.wiring import Services


def routes(services: "Services", store: Store) -> list[Route]:
    video, image = videos.Videos(services, store), images.Images(services, store)
    return [
        Route(videos.VIDEOS, video.create, methods=["POST"]),
        Route(videos.VIDEOS, video.page, methods=["GET"]),
        Route(videos.VIDEO, video.poll, methods=["GET"]),
        Route(videos.VIDEO, video.delete, methods=["DELETE"]),
        Route(videos.CONTENT, video.content, methods=["GET"]),
        Route(videos.REMIX, video.remix, methods=["POST"]),
        Route(images.CONTENT, image.content, methods=["GET"]),
        *(
            Route(route, partial(image.create, route=route), methods=["POST"])
            for route in ("/v1/images/generations", "/v1/images/edits")
        ),
    ]
