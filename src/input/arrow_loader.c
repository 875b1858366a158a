#include "arrow_loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

#define MODULE_NAME "llmbatch-arrow.so"
#define CURE "run `make arrow` in llmbatch's sources, and `make install` if it was installed"
#define SPELLED(name) #name
#define SPELLING_OF(macro) SPELLED(macro)

/* From the program's folder: in a build, and in an installation. */
static const char *const places[] = {"arrow/" MODULE_NAME, "../lib/llmbatch/" MODULE_NAME};

static const ArrowModule *module;
static Error failure;

static char *find_module(Error *error) {
    char folder[PATH_MAX] = "";
    if (readlink("/proc/self/exe", folder, sizeof folder - 1) < 0) {
        error_set_errno(error, "cannot find the program's own folder");
        return NULL;
    }
    folder[path_name(folder) - folder] = '\0';
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        char *path = path_join(folder, places[i]);
        if (path_exists(path)) {
            return path;
        }
        free(path);
    }
    error_set(error, "this llmbatch has no module for Apache Arrow: " CURE);
    return NULL;
}

/* Arrow's allocator may start a thread as it loads, which must take none of the job's signals. */
static void *load_with_signals_blocked(const char *path) {
    sigset_t all;
    sigset_t before;
    REQUIRE(sigfillset(&all) == 0 && pthread_sigmask(SIG_SETMASK, &all, &before) == 0);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    REQUIRE(pthread_sigmask(SIG_SETMASK, &before, NULL) == 0);
    return library;
}

static void load(void) {
    char *path = find_module(&failure);
    if (path) {
        void *library = load_with_signals_blocked(path);
        module = library ? dlsym(library, SPELLING_OF(ARROW_MODULE_SYMBOL)) : NULL;
        if (!module) {
            error_set(&failure, "the module for Apache Arrow does not load here (%s): " CURE,
                      dlerror());
        }
        free(path);
    }
}

const ArrowModule *arrow_module_load(Error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(pthread_once(&once, load) == 0);
    if (!module) {
        *error = failure;
    }
    return module;
}
