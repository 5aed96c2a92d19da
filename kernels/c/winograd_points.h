/* Winograd's points are 0, 1, -1 and infinity for tiles of 2 outputs, and 0, P, -P, Q, -Q and infinity for 4. These P and Q
 * lose fewer digits than the usual 1 and 2. codegen/c/templates/winograd.py transforms constant filters with the same
 * points, in the same order. */

#define P 0.625f
#define Q 1.5f
