# `llmbatch serve` needs libmicrohttpd. Without it the program builds, and that one command refuses.
# The top Makefile includes this.

http_package := $(if $(filter 0,$(HTTP)),,$(shell pkg-config --exists libmicrohttpd 2>/dev/null && echo libmicrohttpd))
ifeq ($(HTTP)$(http_package),1)
$(error HTTP=1, but pkg-config finds no libmicrohttpd; docs/install.md says where to get it)
endif
unused_http_source := src/serve/http/$(if $(http_package),absent,microhttpd).c
