"""Small tools that know nothing of the compiler."""

from nox.utils import logging as logging
