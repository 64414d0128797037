#include "pack/table/table.h"

#include <thread>

#include "pack/table/csv.h"
#include "pack/table/shape.h"
#include "support.h"

namespace sennit::pack {
namespace {

using PackTable = InFolder;

std::string summary(const std::string& text) {
  std::string lines;
  for (const Row& row : parse_table(toy::catalog(), text, "t.csv")) {
    const OpSpec& op = toy::catalog()[row.key.op];
    lines += fmt::format("{} {} {} {}\n", row.key.target->name, row.key.sm_count,
                         format_shape(op, row.key.shape), op.kernels[row.kernel].name);
  }
  return lines;
}

Row gemm_row(int64_t m, size_t kernel) {
  return {{&target_named("gfx942"), 304, toy::kGemm, {1, 4096, m}}, kernel};
}

std::string merged(const std::string& text, const Row& row) {
  return with_row(toy::catalog(), text, "t.csv", row, 1.5);
}

TEST_F(PackTable, ReadsAsPeopleSaveIt) {
  const std::string clean =
      "target,sm_count,op,recipe,n,m,kernel,us\ngfx942,304,toy.gemm,block,4096,16,small,1.5\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : clean) utf16.append({c, '\0'});
  for (const std::string& text : std::vector<std::string>{
           clean, utf16,
           "\xef\xbb\xbftarget,sm_count,op,recipe,n,m,kernel\r\ngfx942,304,toy.gemm,block,4096,16,"
           "small\r\n\r\n",
           "target,sm_count,op,recipe,n,m,kernel\rgfx942,304,toy.gemm,block,4096,16,small",
           "sep=;\ntarget;sm_count;op;recipe;n;m;kernel;us\ngfx942;304;toy.gemm;block;4.096;16,0;small;1,5\n;"
           ";;;;;;\n",
           "Tuned, \"quickly\n\n,,\nKernel, M ,N,Recipe,OP,CU count,GFX,note\n"
           " SMALL ,16,\"4,096\",Block,Toy.Gemm,304.0,GFX942:sramecc+:xnack-,\"a, \"\"b\"\"\nc\"\n",
           "\ttarget\tsm_count\top\trecipe\tn\tm\tkernel\n# a comment\n0\tgfx942\t304\ttoy.gemm\tblock\t4 "
           "096\t16\tsmall\t\t\n",
           "Target,gfx942,Op,toy.gemm\n# gfx942,304,toy.gemm,block,4096,8,plain\n" + clean +
               "#gfx942,304,toy.gemm,block,4096,32,plain,1\n# Was it, \"perhaps, the clock, or not?\n",
           "target,sm_count,op,kernel,recipe,n,m,\"time\n(us)\"\ngfx942,304,toy.gemm,small,block,4096,16,1.5,"
           ",\n",
           "op,target\ntarget,sm_count,op,recipe,n,m,kernel\ngfx942,304,toy.gemm,block,4096,16,small\n"}) {
    EXPECT_EQ(summary(text), "gfx942 304 recipe=block n=4096 m=16 small\n") << text;
  }
  EXPECT_EQ(summary(""), "");
  EXPECT_EQ(summary("# sennit-table 1\n"), "");
}

TEST_F(PackTable, BadRowsAreErrorsWithFileAndLine) {
  for (const auto& [row, phrase] : std::vector<std::pair<std::string, std::string>>{
           {"gfx943,304,toy.gemm,row,8,8,,small", "unknown target 'gfx943'"},
           {"gfx942,304,toy.gem,row,8,8,,small", "unknown op 'toy.gem'"},
           {"gfx942,304,toy.gemm,row,8,8,,tree", "unknown kernel 'tree'"},
           {"gfx942,304,toy.gemm,col,8,8,,small", "recipe: expected one of row, block"},
           {"gfx942,304,toy.gemm,row,4.000,8,,small", "n: '4.000' could be 4 or 4000"},
           {"gfx942,304,toy.gemm,row,1.05E+06,8,,small", "n: expected a whole number"},
           {"gfx942,304,toy.gemm,row,8.5,8,,small", "n: expected a whole number"},
           {"gfx942,304,toy.gemm,row,-8,8,,small", "n: expected a whole number"},
           {"gfx942,304,toy.gemm,row,99999999999999999999,8,,small", "n: expected a whole number"},
           {"gfx942,0,toy.gemm,row,8,8,,small", "sm_count: expected 1 to"},
           {"gfx942,304,toy.gemm,row,8,7,,even", "even cannot compute recipe=row n=8 m=7"},
           {"gfx942,304,toy.gemm,row,4,096,8,,small", "9 cells and the header 8"},
           {"gfx942,304,toy.gemm,row,8", "m: the cell is empty"},
           {"gfx942,304,\"toy.gemm,row,8,8,,small", "never closed"},
           {std::string(5000, ','), "more than 1024 columns"},
           {"# sennit-table 2", "format version 2"}}) {
    const std::string text = fmt::format("{}\n{}\n", kToyHeader, row);
    EXPECT_TRUE(fails_with([&] { return summary(text); }, {"t.csv:3: ", phrase}));
  }
}

TEST_F(PackTable, BadHeadersAreErrors) {
  EXPECT_TRUE(
      fails_with([] { return summary("gfx942,304,toy.norm,8,tree\n"); }, {"t.csv:1: found no header"}));
  EXPECT_TRUE(fails_with([] { return summary("target,gfx,op\n"); }, {"t.csv:1: ", "both mean 'target'"}));
  EXPECT_TRUE(fails_with([] { return summary("target,op\nsm_80,toy.norm"); }, {"needs a column 'sm_count'"}));
  EXPECT_TRUE(
      fails_with([] { return summary("\"# sennit-table 7\";;\ntarget;op\n"); }, {"format version 7"}));
}

TEST_F(PackTable, DuplicatesMustAgreeWithinALayer) {
  const char* tree = "sm_80,108,toy.norm,,,,64,tree\n";
  const char* tree2 = "sm_80,108,toy.norm,,,,64,tree2\n";
  EXPECT_EQ(layers({std::string(tree) + tree}).rows.size(), 1);
  EXPECT_EQ(layers({tree, tree2}).rows.size(), 2);
  EXPECT_TRUE(fails_with([&] { return layers({std::string(tree) + tree2}); },
                         {"t0.csv:3: gives tree2", "t0.csv:2 gives it tree"}));
}

TEST_F(PackTable, AHugeFileIsRefusedUnread) {
  const fs::path path = write("huge.csv", "");
  fs::resize_file(path, size_t{1} << 36);
  EXPECT_TRUE(fails_with([&] { Tables().add_layer(toy::catalog(), {&path, 1}); }, {"huge.csv", "64 MiB"}));
}

TEST_F(PackTable, MergingKeepsEverythingElse) {
  EXPECT_EQ(merged("", gemm_row(16, 1)),
            "# sennit-table "
            "1\ntarget,sm_count,op,recipe,n,m,kernel,us\ngfx942,304,toy.gemm,block,4096,16,small,1.50\n");
  const std::string head = "My rows\r\nNote;Kernel;Target;sm_count;op;recipe;n;m;us\r\n";
  const std::string other = "keep ; plain;gfx942;304;toy.gemm;block;4096;8;9\r\n# end";
  EXPECT_EQ(merged(head + "\"a;b\";plain;gfx942;304;toy.gemm;block;4096;16;9\r\n" + other, gemm_row(16, 1)),
            head + "\"a;b\";small;gfx942;304;toy.gemm;block;4096;16;1,50\r\n" + other);
  EXPECT_EQ(merged(head + other, gemm_row(16, 1)),
            head + other + "\r\n;small;gfx942;304;toy.gemm;block;4096;16;1,50\r\n");
}

TEST_F(PackTable, MergingWidensTheHeaderForAnotherOp) {
  EXPECT_EQ(
      summary(merged("target,sm_count,op,hidden,kernel\nsm_80,108,toy.norm,64,tree\n", gemm_row(16, 1))),
      "sm_80 108 hidden=64 tree\ngfx942 304 recipe=block n=4096 m=16 small\n");
}

TEST_F(PackTable, MergingLeavesABrokenTableAlone) {
  const fs::path path = write("t.csv", "not a table\n");
  EXPECT_TRUE(fails_with([&] { merge_row(toy::catalog(), path, gemm_row(1, 1), 1); }, {"no header"}));
  EXPECT_EQ(read_file(path, kMiB), "not a table\n");
}

TEST_F(PackTable, WritersAtOnceLoseNoRow) {
  const fs::path path = folder() / "new" / "t.csv";
  {
    std::vector<std::jthread> writers;
    writers.reserve(8);
    for (int64_t writer = 0; writer < 8; ++writer) {
      writers.emplace_back([&, writer] {
        for (int64_t i = 1; i <= 4; ++i) merge_row(toy::catalog(), path, gemm_row(writer * 4 + i, 1), 1);
      });
    }
  }
  EXPECT_EQ(read_calls(toy::catalog(), path).size(), 32);
  EXPECT_EQ(list_folder(path.parent_path()), std::vector{path});
}

}  // namespace
}  // namespace sennit::pack
