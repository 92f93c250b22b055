"""Choosing the back end for the options and the machine."""

import logging

from serve.config import Config
from serve.errors import StartupError
from serve.kernels.cpu import CpuKernels, MissingExtensionError
from serve.kernels.protocol import Kernels
from serve.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)


def select_kernels(config: Config, threads: int) -> Kernels:
    if config.kernels == "reference":
        return ReferenceKernels()
    try:
        return CpuKernels(threads)
    except MissingExtensionError as error:
        if config.kernels == "cpu":
            raise StartupError(str(error)) from None
        logger.warning("%s Using the reference kernels, which are MANY TIMES SLOWER.", error)
        return ReferenceKernels()
