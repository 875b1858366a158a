#include "llmbatch/job/prepare.h"

#include "claim.h"
#include "identity.h"
#include "llmbatch/base/log.h"

ExitCode job_prepare(const Options *options, const Teacher *teacher, const Layout *layout,
                     GpuSpeeds speeds) {
    Error error;
    Claim claim = {0};
    Manifest *ours = identity_describe(teacher, options, &error);
    ExitCode code = ours ? claim_manifest(options, teacher, layout, speeds, ours, &claim, &error)
                         : EXIT_REFUSED;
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
