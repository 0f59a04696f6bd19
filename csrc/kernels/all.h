/* Every kernel family, compiled for the lane vocabulary that the including target chose, and the
 * table of them. The target defines HO_TARGET_TABLE and HO_TARGET_NAME. */
#include "kernels/table.h"

const ho_kernels HO_TARGET_TABLE = {
    .name = HO_TARGET_NAME,
};
