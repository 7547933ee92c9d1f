"""The routes of video and image jobs."""

from collections.abc import Callable
from functools import partial

from starlette.routing import Route

from frontends.api.registry import IMAGE_EDITS, IMAGE_GENERATIONS, VIDEOS
from frontends.jobs import images, videos
from frontends.jobs.generated_videos import GeneratedVideos
from frontends.jobs.video_run import VideoRun
from frontends.proxy.proxy import Proxy
from frontends.store.leases import LeasedRuns
from frontends.store.store import Store


def routes(proxy: Proxy, store: Store, runs: LeasedRuns[VideoRun], next_id: Callable[[], int]) -> list[Route]:
    video = videos.Videos(proxy, store, GeneratedVideos(proxy, store, runs, next_id), next_id)
    image = images.Images(proxy, store)
    return [
        Route(VIDEOS.route, video.create, methods=["POST"]),
        Route(VIDEOS.route, video.page, methods=["GET"]),
        Route(videos.VIDEO.route, video.poll, methods=["GET"]),
        Route(videos.VIDEO.route, video.delete, methods=["DELETE"]),
        Route(videos.CONTENT.route, video.content, methods=["GET"]),
        Route(videos.REMIX.route, video.remix, methods=["POST"]),
        Route(images.CONTENT.route, image.content, methods=["GET"]),
        *(
            Route(endpoint.route, partial(image.create, endpoint=endpoint), methods=["POST"])
            for endpoint in (IMAGE_GENERATIONS, IMAGE_EDITS)
        ),
    ]
