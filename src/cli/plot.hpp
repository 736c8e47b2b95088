// Draws results with gnuplot, to a png, jpg or svg file.
#pragma once

#include "cli/records.hpp"

namespace meshmul::cli {

/// Throws ValueError unless gnuplot runs, and the file could be written.
void check_plot(const std::string& path);

/// Rate against size for each kernel and type, with the best point and each peak marked.
void draw_curves(const std::vector<Record>& records, const std::string& title,
                 const std::string& path);

/// Rate against arithmetic intensity, under the roofs of the peak and the memory's bandwidth.
void draw_roofline(const std::vector<Record>& records, const std::string& title,
                   const std::string& path);

}  // namespace meshmul::cli
