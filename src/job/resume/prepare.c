#include "llmbatch/job/prepare.h"

#include "../after/work_list.h"
#include "claim.h"
#include "identity.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/store/folder.h"

/* Nothing would sweep the list from a folder that is complete already. */
static bool list_work(const Options *options, const Teacher *teacher, Claim *claim, Error *error) {
    bool is_complete = false;
    return !options->after || (directory_has(options->output, SUCCESS_NAME, &is_complete, error) &&
                               (is_complete || work_list_claim(options, teacher, claim, error)));
}

ExitCode job_prepare(const Options *options, const Teacher *teacher, const Layout *layout,
                     GpuSpeeds speeds) {
    Error error;
    Claim claim = {0};
    Manifest *ours = identity_describe(teacher, options, &error);
    ExitCode code = ours ? claim_manifest(options, teacher, layout, speeds, ours, &claim, &error)
                         : EXIT_REFUSED;
    if (code == EXIT_DONE && !list_work(options, teacher, &claim, &error)) {
        code = EXIT_REFUSED;
    }
    if (code == EXIT_DONE) {
        int64_t records = manifest_record_count(claim.manifest);
        int64_t parts = claim.manifest->part_count;
        log_info("%s is prepared: %s record%s in %s part%s", options->output,
                 readable_count(records).text, plural(records), readable_count(parts).text,
                 plural(parts));
    } else {
        log_error("%s", error.message);
    }
    claim_free(&claim);
    manifest_free(ours);
    return code;
}
