from tests.support.journeys import journeys

__all__ = ["journeys"]
