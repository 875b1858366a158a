/* llmbatch without foresight: it starts any row at once, however little cache is left. So rows are
 * evicted again and again, which the real program avoids. These take the place of demand.c. */
#include "../../../src/engine/demand.h"
#include "llmbatch/cli/commands.h"

Demand demand_create(const StatePlan *plan, const AnswerLengths *lengths) {
    (void)lengths;
    return (Demand){.plan = plan};
}

void demand_add(Demand *demand, const RowDemand *row) {
    (void)demand, (void)row;
}

double demand_peak(const Demand *demand) {
    (void)demand;
    return 0;
}

int main(int argc, char **argv) {
    return (int)cli_main(argc, argv);
}
