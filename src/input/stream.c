#include "stream.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/pulse.h"

typedef enum { CODEC_NONE, CODEC_GZIP, CODEC_ZSTD } Codec;

enum { PACKED_PIECE = 128 * KIB, SKIP_PIECE = 256 * KIB, GZIP_WINDOW_BITS = 16 + MAX_WBITS };

struct InputStream {
    const char *path;
    int descriptor;
    Codec codec;
    int64_t file_size, file_offset;
    int64_t offset; /* after decompression */

    z_stream gzip;
    ZSTD_DCtx *zstd;
    bool inside_frame; /* of zstd, or a member of gzip: the file must not end here */
    size_t packed_used, packed_size;
    uint8_t packed[PACKED_PIECE];
};

static const char *const codec_names[] = {"plain", "gzip", "zstd"};

static bool refuse_pipe(const char *path, Error *error) {
    return FAIL(error,
                "%s is a pipe or a device, but a job reads its input more than once: save the data "
                "to a file, which may be .gz or .zst",
                path);
}

bool input_stream_check(const char *path, Error *error) {
    struct stat status;
    if (strcmp(path, "-") == 0) {
        return refuse_pipe("standard input", error);
    }
    if (stat(path, &status) != 0 || access(path, R_OK) != 0) {
        return FAIL_ERRNO(error, "cannot read %s", path);
    }
    if (S_ISDIR(status.st_mode)) {
        return FAIL(error, "%s is a folder, where a file was expected", path);
    }
    return S_ISREG(status.st_mode) || refuse_pipe(path, error);
}

static bool read_file(InputStream *stream, void *data, size_t size, size_t *got, Error *error) {
    *got = (size_t)MIN((int64_t)size, stream->file_size - stream->file_offset);
    if (!file_read_at(stream->descriptor, data, *got, stream->file_offset)) {
        return FAIL_ERRNO(error, "cannot read %s", stream->path);
    }
    stream->file_offset += (int64_t)*got;
    return true;
}

static bool name_ends_with(const char *path, const char *suffix) {
    const char *dot = strrchr(path, '.');
    return dot && strcmp(dot, suffix) == 0;
}

static bool could_start_json(uint8_t byte) {
    return byte != 0 && strchr("{[ \t\r\n\xef", byte); /* the last is of a byte order mark */
}

/* The content decides, because browsers unpack a download and keep its name. */
static bool choose_codec(InputStream *stream, Error *error) {
    uint8_t magic[4] = {0};
    size_t got = 0;
    if (!read_file(stream, magic, sizeof magic, &got, error)) {
        return false;
    }
    stream->file_offset = 0;
    bool is_skippable_frame =
        (magic[0] & 0xf0) == 0x50 && memcmp(magic + 1, "\x2a\x4d\x18", 3) == 0;
    if (memcmp(magic, "\x1f\x8b", 2) == 0) {
        stream->codec = CODEC_GZIP;
        REQUIRE(inflateInit2(&stream->gzip, GZIP_WINDOW_BITS) == Z_OK);
    } else if (memcmp(magic, "\x28\xb5\x2f\xfd", 4) == 0 || is_skippable_frame) {
        stream->codec = CODEC_ZSTD;
        stream->zstd = ZSTD_createDCtx();
        REQUIRE(stream->zstd);
        int longest = ZSTD_dParam_getBounds(ZSTD_d_windowLogMax).upperBound; /* zstd --long=31 */
        REQUIRE(!ZSTD_isError(ZSTD_DCtx_setParameter(stream->zstd, ZSTD_d_windowLogMax, longest)));
    } else if ((name_ends_with(stream->path, ".gz") || name_ends_with(stream->path, ".zst")) &&
               !could_start_json(magic[0])) {
        return FAIL(error, "%s is cut or corrupt: it does not start as an archive; copy it again",
                    stream->path);
    }
    return true;
}

InputStream *input_stream_open(const char *path, Error *error) {
    if (!input_stream_check(path, error)) {
        return NULL;
    }
    InputStream *stream = NEW(InputStream);
    stream->path = path;
    stream->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    stream->file_size = stream->descriptor < 0 ? -1 : lseek(stream->descriptor, 0, SEEK_END);
    if (stream->file_size < 0) {
        error_set_errno(error, "cannot read %s", path);
    } else if (choose_codec(stream, error)) {
        return stream;
    }
    input_stream_close(stream);
    return NULL;
}

void input_stream_close(InputStream *stream) {
    if (!stream) {
        return;
    }
    if (stream->codec == CODEC_GZIP) {
        (void)inflateEnd(&stream->gzip);
    }
    (void)ZSTD_freeDCtx(stream->zstd);
    if (stream->descriptor >= 0) {
        (void)close(stream->descriptor); /* only read, so nothing can be lost */
    }
    free(stream);
}

bool input_stream_is_archive(const InputStream *stream) {
    return stream->codec != CODEC_NONE;
}

/* Each of these two unpacks what it can of `packed`, and returns the fault or NULL. */
static const char *unpack_gzip(InputStream *stream, ZSTD_outBuffer *out) {
    z_stream *gzip = &stream->gzip;
    if (!stream->inside_frame) {
        REQUIRE(inflateReset(gzip) == Z_OK);
    }
    gzip->next_in = stream->packed + stream->packed_used;
    gzip->avail_in = (uInt)(stream->packed_size - stream->packed_used);
    gzip->next_out = (Bytef *)out->dst + out->pos;
    gzip->avail_out = (uInt)(out->size - out->pos);
    int status = inflate(gzip, Z_NO_FLUSH);
    stream->packed_used = stream->packed_size - gzip->avail_in;
    out->pos = out->size - gzip->avail_out;
    stream->inside_frame = status != Z_STREAM_END;
    if (status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR) {
        return NULL;
    }
    return gzip->msg ? gzip->msg : zError(status);
}

static const char *unpack_zstd(InputStream *stream, ZSTD_outBuffer *out) {
    ZSTD_inBuffer in = {stream->packed, stream->packed_size, stream->packed_used};
    size_t status = ZSTD_decompressStream(stream->zstd, out, &in);
    stream->packed_used = in.pos;
    stream->inside_frame = status != 0;
    return ZSTD_isError(status) ? ZSTD_getErrorName(status) : NULL;
}

static bool unpack(InputStream *stream, ZSTD_outBuffer *out, Error *error) {
    while (out->pos < out->size) {
        if (stream->packed_used == stream->packed_size) {
            stream->packed_used = 0;
            if (!read_file(stream, stream->packed, PACKED_PIECE, &stream->packed_size, error)) {
                return false;
            }
        }
        bool file_ended = stream->packed_size == 0;
        if (file_ended && !stream->inside_frame) {
            break;
        }
        size_t before = out->pos;
        const char *fault =
            stream->codec == CODEC_GZIP ? unpack_gzip(stream, out) : unpack_zstd(stream, out);
        if (fault) {
            return FAIL(error, "%s is a corrupt %s archive (%s): copy or compress it again",
                        stream->path, codec_names[stream->codec], fault);
        }
        if (file_ended && stream->inside_frame && out->pos == before) {
            return FAIL(error, "%s is a %s archive that is cut short: copy or compress it again",
                        stream->path, codec_names[stream->codec]);
        }
    }
    return true;
}

bool input_stream_read(InputStream *stream, Buffer *bytes, size_t size, Error *error) {
    size_t start = bytes->size;
    ZSTD_outBuffer out = {buffer_extend(bytes, size), size, 0};
    bool ok = stream->codec == CODEC_NONE ? read_file(stream, out.dst, size, &out.pos, error)
                                          : unpack(stream, &out, error);
    buffer_truncate(bytes, start + (ok ? out.pos : 0));
    stream->offset += (int64_t)out.pos;
    return ok;
}

static void start_archive_again(InputStream *stream) {
    stream->offset = stream->file_offset = 0;
    stream->packed_used = stream->packed_size = 0;
    stream->inside_frame = false;
    if (stream->zstd) {
        REQUIRE(!ZSTD_isError(ZSTD_DCtx_reset(stream->zstd, ZSTD_reset_session_only)));
    }
}

static bool skip_to(InputStream *stream, int64_t offset, Error *error) {
    Buffer skipped = {0};
    bool ok = true;
    do {
        buffer_truncate(&skipped, 0);
        size_t size = (size_t)MIN(offset - stream->offset, SKIP_PIECE);
        ok = input_stream_read(stream, &skipped, size, error);
        pulse_beat();
    } while (ok && skipped.size > 0);
    buffer_free(&skipped);
    return ok;
}

bool input_stream_seek(InputStream *stream, int64_t offset, Error *error) {
    if (stream->codec == CODEC_NONE) {
        stream->offset = stream->file_offset = MIN(offset, stream->file_size);
    } else {
        if (offset < stream->offset) {
            start_archive_again(stream);
        }
        if (!skip_to(stream, offset, error)) {
            return false;
        }
    }
    return stream->offset == offset ||
           FAIL(error, "%s has become shorter since it was first read", stream->path);
}
