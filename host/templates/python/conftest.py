"""Lets tests import the rule, by putting stand-ins where the build puts the gateway's bindings."""

import testing

testing.install()
