# What building and running llmbatch needs, from conda-forge and without root. docs/install.md has the
# commands, and what to add for CUDA.
name: llmbatch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gcc_linux-64>=12,<14
  - make
  - pkg-config
  - openmpi=5
  - hdf5=1.14=nompi*
  - zstd
  - zlib
  - jansson
  - oniguruma
  - libutf8proc
  - xxhash
  - libmicrohttpd
  # For Parquet and Arrow files.
  - gxx_linux-64>=12,<14
  - libparquet>=24
  # For `make demo` and `make test`.
  - check
  - groff
  - python=3.12
  - strace
