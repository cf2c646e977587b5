// pause:  holds up its stream, so that the host can queue launches that then run with no gap between them.
// Layout: one thread.
#include "common/common.cuh"

struct Args {
    u32 nanoseconds;
};

DEVICE u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

KERNEL void __launch_bounds__(1) pause(Args a) {
    for (u64 end = now() + a.nanoseconds; now() < end;) __nanosleep(1000);
}
